//! One measured figure, with what it is compared to and what it should reach.

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Seconds,
    Bytes,
    PerSecond,
    /// A number from 0 to 1, where 1 is best.
    Index,
}

impl Unit {
    fn show(self, value: f64) -> String {
        let (value, unit) = match self {
            Self::Index => return format!("{value:.3}"),
            Self::PerSecond => return format!("{}/s", grouped(value as usize)),
            Self::Bytes => return format!("{value:.1} B"),
            Self::Seconds if value.abs() < 1e-6 => (value * 1e9, "ns"),
            Self::Seconds if value < 1e-3 => (value * 1e6, "µs"),
            Self::Seconds if value < 1.0 => (value * 1e3, "ms"),
            Self::Seconds => (value, "s"),
        };
        format!("{} {unit}", three_digits(value))
    }

    fn more_is_better(self) -> bool {
        matches!(self, Self::PerSecond | Self::Index)
    }
}

pub fn three_digits(value: f64) -> String {
    let decimals = usize::from(value.abs() < 99.95) + usize::from(value.abs() < 9.995);
    let rounded: f64 = format!("{value:.decimals$}").parse().unwrap_or(value);
    rounded.to_string()
}

/// 1234567 as `1,234,567`.
pub fn grouped(number: usize) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

pub struct Figure {
    what: String,
    unit: Unit,
    value: f64,
    peer: Option<(String, f64)>,
    /// With a peer, the least advantage over it. Without, the worst acceptable value.
    pub target: Option<f64>,
    /// Its label in the chart, if it appears there.
    pub bar: Option<String>,
}

impl Figure {
    pub fn new(what: impl Into<String>, unit: Unit, value: f64) -> Self {
        Self {
            what: what.into(),
            unit,
            value,
            peer: None,
            target: None,
            bar: None,
        }
    }

    pub fn time(what: impl Into<String>, seconds: f64) -> Self {
        Self::new(what, Unit::Seconds, seconds)
    }

    pub fn against(mut self, peer: impl Into<String>, value: f64) -> Self {
        self.peer = Some((peer.into(), value));
        self
    }

    pub fn target(mut self, target: impl Into<Option<f64>>) -> Self {
        self.target = target.into();
        self
    }

    pub fn bar(mut self, label: impl Into<String>) -> Self {
        self.bar = Some(label.into());
        self
    }

    /// How many times better than the peer. Below 1 is worse.
    pub fn advantage(&self) -> Option<f64> {
        let ratio = self.value / self.peer.as_ref()?.1;
        Some(if self.unit.more_is_better() {
            ratio
        } else {
            ratio.recip()
        })
    }

    pub fn met(&self) -> Option<bool> {
        let target = self.target?;
        Some(match self.advantage() {
            Some(advantage) => advantage >= target,
            None if self.unit.more_is_better() => self.value >= target,
            None => self.value <= target,
        })
    }

    /// An advantage in words: `3.1x less`.
    pub fn times(&self, advantage: f64) -> String {
        let more = (advantage >= 1.0) == self.unit.more_is_better();
        let factor = three_digits(advantage.max(advantage.recip()));
        match (factor.as_str(), more) {
            ("1", _) => "the same".into(),
            (_, true) => format!("{factor}x more"),
            (_, false) => format!("{factor}x less"),
        }
    }

    fn target_in_words(&self, target: f64) -> String {
        match self.peer {
            Some(_) if target > 1.0 => self.times(target),
            Some(_) if target < 1.0 => format!("at most {}", self.times(target)),
            Some(_) => "no worse".into(),
            None if self.unit.more_is_better() => format!("at least {}", self.unit.show(target)),
            None => format!("at most {}", self.unit.show(target)),
        }
    }

    fn cells(&self) -> [Option<String>; 6] {
        let peer = self.peer.as_ref();
        [
            Some(self.what.clone()),
            Some(self.unit.show(self.value)),
            peer.map(|(name, value)| format!("{name}: {}", self.unit.show(*value))),
            self.advantage().map(|advantage| self.times(advantage)),
            self.target.map(|target| self.target_in_words(target)),
            self.met()
                .map(|met| if met { "yes" } else { "**no**" }.into()),
        ]
    }
}

/// A Markdown table, without the columns that no figure fills.
pub fn table(figures: &[Figure]) -> String {
    let header = ["Measure", "Fencepost", "Against", "Result", "Target", "Met"];
    let rows: Vec<_> = figures.iter().map(Figure::cells).collect();
    let filled = |column: &usize| rows.iter().any(|row| row[*column].is_some());
    let line = |cells: [&str; 6]| {
        let cells: Vec<_> = (0..6).filter(filled).map(|column| cells[column]).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    let body = rows
        .iter()
        .map(|row| line(row.each_ref().map(|cell| cell.as_deref().unwrap_or(""))));
    line(header) + &line(["---"; 6]) + &body.collect::<String>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_are_judged_in_the_right_direction() {
        let rate = Figure::new("c", Unit::PerSecond, 15_000.0);
        let figures = [
            Figure::time("a", 1e-6).against("x", 3.5e-6).target(3.0),
            Figure::time("b", 3e-3).against("x", 2e-3).target(1.0 / 1.4),
            rate.against("x", 10_000.0).target(2.0),
            Figure::time("d", 3e-3).target(2e-3),
        ];
        let expected = [
            "| a | 1 µs | x: 3.5 µs | 3.5x less | 3x less | yes |",
            "| b | 3 ms | x: 2 ms | 1.5x more | at most 1.4x more | **no** |",
            "| c | 15,000/s | x: 10,000/s | 1.5x more | 2x more | **no** |",
            "| d | 3 ms |  |  | at most 2 ms | **no** |",
        ];
        assert_eq!(
            table(&figures).lines().skip(2).collect::<Vec<_>>(),
            expected
        );
    }
}

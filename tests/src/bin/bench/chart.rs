//! An SVG chart of the advantage over each peer, on a log scale, with a mark at each target.

use crate::figure::Figure;

const WIDTH: f64 = 900.0;
const LABELS: f64 = 370.0;
const RESULTS: f64 = 110.0;
const TOP: f64 = 70.0;
const ROW: f64 = 26.0;

pub fn draw(figures: &[Figure]) -> String {
    let bars: Vec<_> = figures
        .iter()
        .filter_map(|figure| Some((figure, figure.bar.as_ref()?, figure.advantage()?)))
        .collect();
    let powers = || bars.iter().map(|bar| bar.2.log2());
    let low = powers().fold(-1.0, f64::min).floor();
    let high = powers().fold(3.0, f64::max).ceil();
    let x = |ratio: f64| LABELS + (ratio.log2() - low) / (high - low) * (WIDTH - LABELS - RESULTS);
    let bottom = TOP + ROW * bars.len() as f64;
    let height = bottom + 34.0;

    let mut svg = vec![format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="{WIDTH}" height="{height}" fill="#fff"/>
<text x="16" y="28" font-size="16" font-weight="bold">Fencepost against each peer: further right is better</text>
<text x="16" y="50" fill="#59636e">Log scale. The black mark is the target. Blue meets it, orange is short of it, and grey has none.</text>"##
    )];
    for power in low as i32..=high as i32 {
        let (ratio, y) = (2f64.powi(power), bottom + 20.0);
        let (x, stroke) = (x(ratio), if power == 0 { "#59636e" } else { "#e1e4e8" });
        svg.push(format!(
            r#"<path d="M{x:.1} {TOP}V{bottom}" stroke="{stroke}"/><text x="{x:.1}" y="{y}" text-anchor="middle">{ratio}x</text>"#
        ));
    }
    for (row, &(figure, label, advantage)) in bars.iter().enumerate() {
        let top = TOP + ROW * row as f64;
        let (middle, baseline) = (top + ROW / 2.0, top + 17.0);
        let colour = match figure.met() {
            Some(true) => "#2f7fc1",
            Some(false) => "#e0872f",
            None => "#8c959f",
        };
        svg.push(format!(
            r#"<text x="16" y="{baseline}">{label}</text><path d="M{:.1} {middle}H{:.1}" stroke="{colour}" stroke-width="16"/><text x="{}" y="{baseline}">{}</text>"#,
            x(1.0),
            x(advantage),
            WIDTH - RESULTS + 12.0,
            figure.times(advantage),
        ));
        if let Some(target) = figure.target {
            svg.push(format!(
                r##"<path d="M{:.1} {}v22" stroke="#000" stroke-width="2"/>"##,
                x(target),
                top + 2.0
            ));
        }
    }
    svg.join("\n") + "\n</svg>\n"
}

//! Server CPU for each command by itself, with small and large arguments.

use anyhow::Result;

use crate::figure::Figure;
use crate::pipeline::{DEPTH, Pipeline, Shape, cpu_per_pair};
use crate::recipes::{self, ACQUIRE, Recipe};
use crate::rig::{Rig, median, take_turns};
use crate::wire::{Command, Expect};

pub fn run(rig: Rig) -> Result<Vec<Figure>> {
    let mut commands = [
        ("`PING`, for comparison", "PING", Expect::Any),
        ("`LOCK.ACQUIRE`, resent", ACQUIRE, Expect::Positive),
        (
            "`LOCK.ACQUIRE`, refused",
            "LOCK.ACQUIRE $name other",
            Expect::Nil,
        ),
        (
            "`LOCK.RENEW`",
            "LOCK.RENEW $name $owner $token",
            Expect::Positive,
        ),
        ("`LOCK.CHECK`", "LOCK.CHECK $name $token", Expect::Positive),
        (
            "`LOCK.CHECK`, with a stale token",
            "LOCK.CHECK $name 1",
            Expect::NotHeld,
        ),
        (
            "`LOCK.CANCEL`",
            "LOCK.CANCEL $name $owner",
            Expect::Positive,
        ),
        ("`LOCK.INFO`", "LOCK.INFO $name", Expect::Any),
        ("`LOCK.TOP`, 64 locks", "LOCK.TOP BY hold", Expect::Any),
        ("`LOCK.LOG`, empty", "LOCK.LOG", Expect::Any),
        ("`LOCK.DOCTOR`", "LOCK.DOCTOR", Expect::Any),
        (
            "`LOCK.RECOVERY STATUS`",
            "LOCK.RECOVERY STATUS",
            Expect::Any,
        ),
        ("`LOCK.POLICY INFO`", "LOCK.POLICY INFO", Expect::Any),
        ("`INFO fencepost`", "INFO fencepost", Expect::Any),
    ]
    .map(|(what, line, expect)| (what, Command::new(line, expect)));
    let mut pipeline = Pipeline::fencepost(rig.fencepost("")?)?;
    // Enough to fill the memory of ended grants, in which a stale token is sought.
    (0..300).try_for_each(|_| pipeline.pairs().map(drop))?;
    let claims = pipeline.acquire(DEPTH)?.to_vec();
    let costs = take_turns(&mut commands, 5, |(_, command)| {
        pipeline.cpu_per_command(command, &claims)
    })?;
    let named = commands.iter().zip(costs);
    let mut figures: Vec<_> = named
        .map(|((what, _), cost)| Figure::time(*what, median(cost)))
        .collect();

    let (name, owner) = (format!("$name{}", "n".repeat(1009)), "o".repeat(256));
    let mut pair = |what: &str, recipe: Recipe, depth: usize| {
        let mut pipeline = [Pipeline::new(rig.fencepost("")?, |_| recipe)?];
        pipeline[0].shape(Shape {
            depth,
            ..Shape::DEEP
        })?;
        figures.push(Figure::time(what, cpu_per_pair(&mut pipeline, 5)?[0]));
        anyhow::Ok(())
    };
    let longest = Recipe::new(
        &format!("LOCK.ACQUIRE {name} {owner}"),
        &format!("LOCK.RELEASE {name} {owner} $token"),
    );
    pair(
        "Acquire and `LOCK.REVOKE`",
        Recipe::new(ACQUIRE, "LOCK.REVOKE $name $token"),
        DEPTH,
    )?;
    pair(
        "Acquire and release, 1,024-byte name and 256-byte owner",
        longest,
        DEPTH,
    )?;
    pair(
        "Acquire and release, set of 1,024 names",
        recipes::fencepost_set(1024),
        4,
    )?;
    Ok(figures)
}

//! The lock's behaviour, as tables.
//!
//! A row is `owner verb names options => reply | answers to blocked owners`, or `+ms` to let time
//! pass. `#2` is the second token issued. An error matches by any words that it contains.

mod support;

use fencepost_core::policy::{Ending, Facts, Objection, Offer, Policy, Terms};
use fencepost_core::*;
use support::{Effects, START, key};

/// Serves by priority. A name's prefix selects any other rule.
struct Rules;

impl Policy for Rules {
    fn watches_nesting(&self) -> bool {
        true
    }

    fn on_acquire(&mut self, facts: &Facts<'_>) -> Result<Offer, Objection> {
        let (mut ttl, mut terms) = (facts.builtin_ttl(), Terms::default());
        match facts.name {
            b"frozen" => return Err(Objection::Denied("frozen".into())),
            b"short" => ttl = Millis(10),
            b"greedy" => ttl = Millis::MAX,
            b"capped" => terms.hold_max = Millis(150),
            b"job" => terms.hold_min = Millis(500),
            b"cool" => terms.expiry_delay = Millis(50),
            _ => {}
        }
        Ok(Offer { ttl, terms })
    }

    fn on_nest(&mut self, facts: &Facts<'_>, held: &[u8]) -> Result<(), Objection> {
        match (facts.name, held) {
            (b"outer", b"inner") => Err(Objection::Denied("order".into())),
            _ => Ok(()),
        }
    }

    fn on_queue(&mut self, facts: &Facts<'_>) -> Result<i64, Objection> {
        Ok(-i64::from(facts.priority))
    }
}

struct Table {
    engine: Engine<Rules>,
    out: Effects,
    tokens: Vec<Token>,
    callers: Vec<(String, WaiterId)>,
}

impl Table {
    fn show(&mut self, result: Result<Option<Grant>, Refusal>) -> String {
        match result {
            Ok(Some(grant)) => format!("{} {}", self.number(grant.token), grant.ttl.0),
            Ok(None) => "nil".into(),
            Err(why) => why.to_string(),
        }
    }

    fn number(&mut self, token: Token) -> String {
        if self.tokens.last() < Some(&token) {
            self.tokens.push(token);
        }
        format!(
            "#{}",
            self.tokens.binary_search(&token).expect("tokens rise") + 1
        )
    }

    fn command(&mut self, words: &[&str]) -> String {
        let (now, db, owner) = (self.out.now, Db(0), Owner(words[0].as_bytes()));
        let mut names: Vec<_> = words
            .get(2)
            .unwrap_or(&"")
            .split(',')
            .map(str::as_bytes)
            .collect();
        names.sort_unstable();
        let option = |name: &str| {
            words
                .iter()
                .find_map(|word| word.strip_prefix(name)?.parse::<u32>().ok())
        };
        let token = option("#").map_or(Token(0), |number| self.tokens[number as usize - 1]);
        let ttl = option("ttl=").map(Millis);
        let (engine, out) = (&mut self.engine, &mut self.out);
        let hashed_keys = engine.hash_keys(db, &names);
        let text = |result: Result<u32, Refusal>| {
            result.map_or_else(|why| why.to_string(), |n| n.to_string())
        };
        match words[1] {
            "acquire" => {
                let wait = option("wait=").map(|ms| Patience::Wait(Millis(ms)));
                let queue = option("queue=").map(|ms| Patience::Queue(Millis(ms)));
                let request = Request {
                    owner,
                    ttl: ttl.or(Some(Millis(100))),
                    patience: wait.or(queue).unwrap_or(Patience::Try),
                    limit: if words.contains(&"shared") {
                        Limit::Shared
                    } else {
                        Limit::from(option("limit=").unwrap_or(1))
                    },
                    priority: option("priority=").unwrap_or(0) as i32,
                    mirrors: words.contains(&"mirror"),
                };
                match engine.acquire(now, &hashed_keys, &request, out) {
                    Ok(Acquired::Waiting(id)) => {
                        engine.attach(id, Caller(self.callers.len()));
                        self.callers.push((words[0].into(), id));
                        "waits".into()
                    }
                    Ok(Acquired::Granted(grant)) => self.show(Ok(Some(grant))),
                    other => self.show(other.map(|_| None)),
                }
            }
            "renew" => text(
                engine
                    .renew(now, &hashed_keys, (owner, token), ttl, out)
                    .map(|grant| grant.ttl.0),
            ),
            "release" => text(
                engine
                    .release(now, &hashed_keys, (owner, token), out)
                    .map(u32::from),
            ),
            "check" => text(engine.check(now, &hashed_keys[0], token).map(|left| left.0)),
            "revoke" => text(Ok(engine
                .revoke(now, &hashed_keys, (token, Ending::Revoked), out)
                .into())),
            "cancel" => engine
                .cancel(now, key(names[0]), owner, out)
                .map_or("nil".into(), |t| self.number(t)),
            "hangs-up" => {
                let caller = self
                    .callers
                    .iter()
                    .rposition(|(name, _)| name == words[0])
                    .unwrap();
                engine.hang_up(now, self.callers[caller].1, Caller(caller));
                String::new()
            }
            "sets" => {
                out.keys.push(names[0].into());
                String::new()
            }
            "deletes" => {
                out.keys.retain(|name| name != names[0]);
                String::new()
            }
            verb => panic!("unknown verb {verb}"),
        }
    }

    fn row(&mut self, row: &str) {
        let (action, expected) = row.split_once("=>").unwrap_or((row, ""));
        let mut seen = vec![match action.trim().strip_prefix('+') {
            Some(ms) => {
                self.out.now = self.out.now + Millis(ms.parse().unwrap());
                String::new()
            }
            None => self.command(&action.split_whitespace().collect::<Vec<_>>()),
        }];
        self.out.run_due(&mut self.engine);
        for (caller, answer) in std::mem::take(&mut self.out.answers) {
            let answer = self.show(answer);
            seen.push(format!("{} {answer}", self.callers[caller.0].0));
        }
        let expected: Vec<_> = expected.split('|').map(str::trim).collect();
        let is_error = |text: &str| {
            text.split(' ')
                .any(|w| w.len() > 2 && w.bytes().all(|b| b.is_ascii_uppercase()))
        };
        let matches = |(seen, expected): (&String, &&str)| {
            seen == expected
                || is_error(expected) && expected.split(' ').all(|word| seen.contains(word))
        };
        assert!(
            seen.len() == expected.len() && seen.iter().zip(&expected).all(matches),
            "{row}\n    gave {seen:?}"
        );
    }
}

macro_rules! scenarios {
    ($($name:ident: $rows:literal)*) => {$(
        #[test]
        fn $name() {
            let (engine, out) = (support::engine(Rules), Effects::at(START));
            let mut table = Table { engine, out, tokens: Vec::new(), callers: Vec::new() };
            $rows.trim().lines().for_each(|row| table.row(row.trim()));
        }
    )*};
}

scenarios! {
    a_resend_gets_the_same_token_and_no_more_time: "
        A acquire x          => #1 100
        +30
        A acquire x ttl=900  => #1 70
        A acquire x shared   => LOCKMODE exclusive
        A release x #1       => 1
        A release x #1       => 0
        B acquire x          => #2 100"

    a_mirror_waits_out_a_key_and_keeps_its_place: "
        O sets x
        A acquire x mirror          => nil
        A acquire x mirror wait=900 => waits
        B acquire x wait=900        => waits
        +20
        O deletes x
        +5                          => | A #1 100
        A release x #1              => 1 | B #2 100"

    a_key_keeps_out_only_mirrors_and_each_name_of_a_set_counts: "
        O sets y
        A acquire x,y mirror           => nil
        B acquire y                    => #1 100
        B release y #1                 => 1
        A acquire x,y mirror queue=900 => nil
        +20
        A acquire x,y mirror queue=900 => nil
        O deletes y
        A acquire x,y mirror queue=900 => #2 100"

    late_commands_leave_the_next_grant_alone: "
        A acquire x          => #1 100
        A release x #1       => 1
        A acquire x          => #2 100
        A release x #1       => 0
        A renew x #1 ttl=900 => NOTHELD released
        B release x #2       => NOTHELD another
        A cancel x           => #2
        A check x #2         => 100"

    an_expired_holder_is_told_so: "
        A acquire x          => #1 100
        B acquire x wait=500 => waits
        +99
        +1                   => | B #2 100
        A renew x #1         => NOTHELD expired
        A check x #1         => NOTHELD expired
        A release x #1       => NOTHELD expired
        B revoke x #2        => 1
        B renew x #2         => NOTHELD revoked"

    a_renewal_never_shortens: "
        A acquire x          => #1 100
        A renew x #1 ttl=10  => 100
        A renew x #1 ttl=300 => 300
        +250
        A renew x #1         => 100
        A renew x #1 ttl=90000000 => ERR max-ttl"

    waiters_go_by_place_then_arrival: "
        A acquire x                     => #1 100
        B acquire x wait=50             => waits
        C acquire x wait=900            => waits
        D acquire x wait=900            => waits
        E acquire x wait=900 priority=1 => waits
        +50                             => | B nil
        A release x #1                  => 1 | E #2 100
        A acquire x                     => nil
        C cancel x                      => nil | C nil
        E release x #2                  => 1 | D #3 100"

    a_lost_connection_keeps_its_place_and_delays_nobody: "
        A acquire x ttl=9000  => #1 9000
        B acquire x wait=9000 => waits
        C acquire x wait=9000 ttl=9000 => waits
        D acquire x wait=9000 => waits
        E acquire x wait=9000 => waits
        F acquire x wait=9000 => waits
        B hangs-up
        E hangs-up
        A release x #1        => 1 | C #2 9000
        B acquire x wait=1    => waits
        B acquire x wait=1    => waits
        +2000
        E acquire x wait=9000 => waits
        C release x #2        => 1 | B #3 100 | B #3 100
        B release x #3        => 1 | D #4 100
        D release x #4        => 1 | F #5 100"

    a_queued_turn_is_reserved_for_a_while: "
        A acquire x           => #1 100
        B acquire x queue=500 => nil
        C acquire x queue=500 => nil
        D acquire x wait=900  => waits
        A release x #1        => 1
        C acquire x queue=500 => nil
        +40
        B acquire x queue=500 => #2 100
        B release x #2        => 1
        +100                  => | D #3 100"

    a_writer_goes_next_and_then_the_readers_together: "
        A acquire x shared          => #1 100
        W acquire x wait=900        => waits
        B acquire x shared          => nil
        B acquire x shared wait=900 => waits
        C acquire x shared wait=900 => waits
        A release x #1              => 1 | W #2 100
        W release x #2              => 1 | B #3 100 | C #4 100"

    the_strictest_limit_applies: "
        A acquire x limit=2 ttl=50   => #1 50
        B acquire x limit=3          => #2 100
        C acquire x limit=3 wait=900 => waits
        +50                          => | C #3 100
        D acquire x limit=2          => nil
        D acquire x limit=3          => #4 100"

    a_waiting_set_holds_nothing_and_is_not_overtaken: "
        A acquire x            => #1 100
        S acquire y,x wait=900 => waits
        S acquire y wait=900   => LOCKMODE overlap
        B acquire y            => nil
        T acquire x,y wait=900 => waits
        A release x #1         => 1 | S #2 100
        S acquire x,y          => #2 100
        S acquire x,z          => LOCKMODE overlap
        S revoke x #2          => 1
        S renew x,y #2 ttl=900 => NOTHELD revoked
        S check y #2           => 100
        S release x,y #2       => NOTHELD revoked | T #3 100"

    the_request_that_closes_a_cycle_fails: r#"
        A acquire x          => #1 100
        B acquire y          => #2 100
        A acquire y wait=900 => waits
        B acquire x wait=900 => DEADLOCK "A" "B" "x" "y"
        B acquire x queue=90 => DEADLOCK
        B release y #2       => 1 | A #3 100"#

    a_cycle_can_run_through_queue_order: r#"
        A acquire x shared          => #1 100
        B acquire y                 => #2 100
        W acquire x wait=900        => waits
        B acquire x shared wait=900 => waits
        A acquire y wait=900        => DEADLOCK "A" "B" "W" behind"#

    a_cycle_can_form_at_a_grant: "
        H acquire x          => #1 100
        B acquire y          => #2 100
        A acquire x wait=900 => waits
        B acquire x wait=900 => waits
        A acquire y wait=900 => waits
        H release x #1       => 1 | A DEADLOCK | A #3 100"

    a_holder_outside_the_cycle_is_a_way_out: "
        A acquire s limit=2          => #1 100
        C acquire s limit=2          => #2 100
        B acquire y                  => #3 100
        A acquire y wait=900         => waits
        B acquire s limit=2 wait=900 => waits
        C acquire y wait=900         => DEADLOCK
        C release s #2               => 1 | B #4 100"

    a_policy_advises_within_bounds: "
        A acquire frozen,x => POLICYDENIED frozen
        A acquire short,x  => #1 10
        A acquire greedy   => #2 86400000
        A acquire inner    => #3 100
        A acquire outer    => POLICYDENIED order
        +100
        A acquire outer    => #4 100"

    a_longest_hold_stops_a_watchdog: "
        A acquire capped          => #1 100
        B acquire capped wait=900 => waits
        +90
        A renew capped #1         => 60
        A renew capped #1         => POLICYDENIED longest
        +60                       => | B #2 100"

    terms_keep_a_name_closed: "
        A acquire job           => #1 100
        A release job #1        => 1
        A release job #1        => 0
        A acquire job           => nil
        B acquire job wait=900  => waits
        +500                    => | B #2 100
        B release job #2        => 1
        C revoke job #2         => 1
        C acquire job,cool      => #3 100
        D acquire cool wait=900 => waits
        +149
        +1                      => | D #4 100"
}

//! Locks of every kind with a history, for tests that copy or reload a server's data.

use crate::{LONG, Server};

/// A lease may grow by this much, the bound on clock skew, each time that it is loaded.
const SKEW_MS: i64 = 5_000;
/// Far longer than any test, and far shorter than `LONG`.
const AGING_MS: i64 = 120_000;

struct Hold {
    db: u8,
    name: &'static str,
    owner: &'static str,
    token: i64,
    ttl_ms: i64,
}

pub struct Scene {
    holds: Vec<Hold>,
    last_token: i64,
}

impl Scene {
    pub fn set(server: &Server) -> Self {
        let mut client = server.client();
        let mut holds = Vec::new();
        let mut expect = |db, name, owner, token, ttl_ms| {
            holds.push(Hold {
                db,
                name,
                owner,
                token,
                ttl_ms,
            })
        };

        expect(0, "plain", "alice", client.take("plain alice"), LONG);

        let token = client.take("renewed alice");
        client.ok(format!("LOCK.RENEW renewed alice {token} TTL {}", 2 * LONG));
        expect(0, "renewed", "alice", token, 2 * LONG);

        let token = client.take("handed-on alice");
        let mut waiter = server.waiter("handed-on bob");
        client.release("handed-on alice", token);
        expect(0, "handed-on", "bob", waiter.read().token(), LONG);

        let token = client.take("readers leaver SHARED");
        expect(
            0,
            "readers",
            "alice",
            client.take("readers alice SHARED"),
            LONG,
        );
        expect(0, "readers", "bob", client.take("readers bob SHARED"), LONG);
        client.release("readers leaver", token);

        expect(
            0,
            "permits",
            "alice",
            client.take("permits alice LIMIT 2"),
            LONG,
        );
        expect(
            0,
            "permits",
            "bob",
            client.take("permits bob LIMIT 3"),
            LONG,
        );

        let token = client.take_set("3 set:x set:y set:freed carol");
        client.release("set:freed carol", token);
        client.ok(format!(
            "LOCK.MRENEW 2 set:x set:y carol {token} TTL {}",
            3 * LONG
        ));
        expect(0, "set:x", "carol", token, 3 * LONG);
        expect(0, "set:y", "carol", token, 3 * LONG);

        let token = client.take("revoked alice");
        client.ok(format!("LOCK.REVOKE revoked {token}"));
        client.take("purged alice");
        client.ok("LOCK.PURGE purged");

        client.ok("SELECT 5");
        expect(5, "plain", "dave", client.take("plain dave"), LONG);
        let last_token = client.take("released dave");
        client.release("released dave", last_token);
        Self { holds, last_token }
    }

    /// Asserts that a primary or a replica has exactly these holds.
    pub fn assert_visible(&self, server: &Server) {
        let mut client = server.client();
        assert_eq!(client.lock_count(), 8);
        for name in ["set:freed", "revoked", "purged"] {
            assert!(client.holders(name).is_empty(), "{name} is held again");
        }
        assert_eq!(client.holders("readers"), ["alice", "bob"]);
        for Hold {
            db,
            name,
            owner,
            token,
            ttl_ms,
        } in &self.holds
        {
            client.ok(format!("SELECT {db}"));
            let info = client.ok(["LOCK.INFO", name]);
            let mut holders = info.field("holders").items().iter();
            let Some(holder) = holders.find(|holder| holder.field("owner") == owner) else {
                panic!("{owner} does not hold {name}: {info:?}");
            };
            assert_eq!(holder.field("token"), token, "{name}");
            let left = holder.field("ttl_ms").int();
            assert!(
                (ttl_ms - AGING_MS..=ttl_ms + 2 * SKEW_MS).contains(&left),
                "{name} has {left} ms left"
            );
        }
    }

    /// Asserts that a primary enforces the holds, then releases them.
    pub fn assert_usable(&self, server: &Server) {
        let mut client = server.client();
        client.assert_refused("permits eve LIMIT 9");
        let reader = client.take("readers eve SHARED");
        assert!(reader > self.last_token);
        client.release("readers eve", reader);

        for Hold {
            db,
            name,
            owner,
            token,
            ..
        } in &self.holds
        {
            client.ok(format!("SELECT {db}"));
            client.assert_refused(&format!("{name} eve"));
            client.ok(format!("LOCK.CHECK {name} {token}"));
            client.ok(format!("LOCK.RENEW {name} {owner} {token}"));
            client.release(&format!("{name} {owner}"), *token);
        }
        assert!(client.take("released eve") > self.last_token);
    }
}

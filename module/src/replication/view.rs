//! Reading what the server believes about its cluster.

use fencepost_core::slots::{NodeId, Peer, View};

use crate::ffi::Ctx;

pub fn read_view(ctx: Ctx<'_>) -> Option<View> {
    let is_up = ctx.cluster_report("INFO")?.contains("cluster_state:ok");
    let endpoint_type = || ctx.setting("cluster-preferred-endpoint-type");
    parse(&ctx.cluster_report("NODES")?, endpoint_type).map(|view| View { is_up, ..view })
}

/// Each node's line is: id, address, flags, primary's id, four more fields, and then slots.
fn parse(nodes: &str, endpoint_type: impl Fn() -> Option<String>) -> Option<View> {
    let id = |text: &str| NodeId::try_from(text.as_bytes()).ok();
    let lines = nodes
        .lines()
        .map(|line| line.split(' ').collect::<Vec<_>>());
    let lines: Vec<_> = lines.filter(|line| line.len() >= 8).collect();
    let has = |line: &[&str], flag| line[2].split(',').any(|it| it == flag);
    let myself = lines.iter().find(|line| has(line, "myself"))?;
    let mut view = View {
        primary: id(myself[3]),
        ..View::default()
    };
    for line in lines
        .iter()
        .filter(|it| !has(it, "myself") && !has(it, "handshake"))
    {
        let peer = Peer {
            is_primary: has(line, "master"),
            follows_me: line[3] == myself[0],
            has_failed: has(line, "fail"),
            owns_slots: line.len() > 8,
        };
        view.peers.insert(id(line[0])?, peer);
    }
    for slots in &myself[8..] {
        let slots = slots.trim_matches(['[', ']']);
        if let Some((slot, _)) = slots.split_once("-<-") {
            view.importing.insert(slot.parse().ok()?);
        } else if let Some((slot, target)) = slots.split_once("->-") {
            let target = lines.iter().find(|line| line[0] == target);
            let address = target.and_then(|line| endpoint(line[1], endpoint_type().as_deref()));
            (view.migrating).insert(slot.parse().ok()?, address.unwrap_or_default());
        } else {
            let (first, last) = slots.split_once('-').unwrap_or((slots, slots));
            view.owned.extend(first.parse().ok()?..=last.parse().ok()?);
        }
    }
    Some(view)
}

/// As the server's own redirections give it, from `ip:port@bus-port[,hostname]`.
fn endpoint(address: &str, endpoint_type: Option<&str>) -> Option<String> {
    let (ip, port) = address.split('@').next()?.rsplit_once(':')?;
    let host = match endpoint_type {
        Some("hostname") => address
            .split(',')
            .nth(1)
            .filter(|it| !it.is_empty())
            .unwrap_or("?"),
        Some("unknown-endpoint") => "",
        _ => ip,
    };
    Some(format!("{host}:{port}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_has_this_nodes_slots_and_its_peers_roles() {
        let [a, b, c] = ["a", "b", "c"].map(|letter| letter.repeat(40));
        let view = parse(
            &format!(
                "$300\r\n{a} h:1@2 myself,master - 0 0 1 connected 0-3 20 [30-<-{c}] [20->-{c}]\n\
             {b} h:3@4 slave,fail? {a} 0 0 1 connected\n\
             {c} h:5@6,name master,fail - 0 0 2 connected 4-19 21-16383\n\r\n"
            ),
            || Some("hostname".into()),
        )
        .unwrap();
        assert_eq!(Vec::from_iter(view.owned.iter()), [0, 1, 2, 3, 20]);
        assert!(view.importing.contains(30) && view.migrating[&20] == "name:5");
        let [replica, other] = [b'b', b'c'].map(|letter| view.peers[&[letter; 40]]);
        assert!(replica.follows_me && !replica.has_failed && !replica.owns_slots);
        assert!(other.is_primary && other.has_failed && other.owns_slots);
    }
}

//! Loading policies off the main thread, and keeping replicas and files in step with them.

use std::collections::VecDeque;
use std::thread::JoinHandle;

use fencepost_core::Millis;
use fencepost_host::{Lineup, LoadError, Loaded, OnFault, Retired, Slot, Source, Sources};

use crate::commands::{Call, Error, Outcome, command, handler};
use crate::ffi::{self, Arg, Blocked, Command, Ctx, Keys, Reply, Target};
use crate::gate::may_replicate;
use crate::node::Node;

/// How often to look whether a worker has finished.
const POLL: Millis = Millis(1);

type Worker<T> = JoinHandle<Result<T, LoadError>>;

#[derive(Default)]
pub struct Loader {
    /// From a file or a primary, and not yet in force. It is what gets saved meanwhile.
    received: Option<Sources>,
    receiving: Option<(Sources, Worker<Lineup>)>,
    loads: VecDeque<(Blocked, Worker<Loaded>)>,
}

pub const SUBCOMMANDS: &[Command] = &[
    Command {
        args: &[Arg::Text(c"module")],
        ..command(
            c"load",
            c"Compiles a policy and makes it active.",
            -3,
            "write admin deny-script",
            "admin write slow dangerous",
            handler!(Keys::None, load),
        )
    },
    command(
        c"unload",
        c"Returns to the built-in behaviour.",
        2,
        "write admin deny-script",
        "admin write slow dangerous",
        handler!(Keys::None, unload),
    ),
];

fn load(node: &mut Node, call: Call<'_>) -> Outcome {
    call.require_primary()?;
    if !call.flags.may_block() {
        return Err(Error::new("LOCK.POLICY LOAD cannot run inside MULTI"));
    }
    let [_, module] = call.words else {
        return Err(Error::new("syntax error"));
    };
    let source = Source {
        module: (*module).into(),
        config: [].into(),
        on_fault: OnFault::Deny,
    };
    let known = node.engine.policy.codes();
    let worker = std::thread::spawn(move || Loaded::compile_reusing(source, &known));
    node.loader.loads.push_back((call.ctx.block(), worker));
    node.chores.do_soon();
    Ok(Reply::Later)
}

fn unload(node: &mut Node, call: Call<'_>) -> Outcome {
    call.require_primary()?;
    let retired = node.engine.policy.unload();
    node.policies_changed(call.ctx, retired);
    Ok(Reply::OK)
}

fn finish<T>(worker: Worker<T>) -> Result<T, String> {
    worker
        .join()
        .map_err(|_| "the compiler failed".to_owned())?
        .map_err(|error| error.to_string())
}

impl Node {
    /// What to save. It does not touch wasmtime, so a forked child may call it.
    pub fn policy_sources(&self) -> Sources {
        self.loader
            .received
            .clone()
            .unwrap_or_else(|| self.engine.policy.sources())
    }

    pub fn policy_id(&self) -> Option<&str> {
        self.engine.policy.get(Slot::Active).map(Loaded::id)
    }

    /// What is wrong with the policies, for `LOCK.DOCTOR`.
    pub fn policy_findings(&self) -> Vec<String> {
        let faults = self
            .engine
            .policy
            .get(Slot::Active)
            .map_or(0, |active| active.stats().faults);
        Vec::from_iter((faults > 0).then(|| format!("The policy has faulted {faults} times. See LOCK.LOG, then mend it or run LOCK.POLICY ROLLBACK.")))
    }

    /// From a file or a primary.
    pub fn receive_policies(&mut self, sources: Sources) {
        self.loader.received =
            Some(sources).filter(|sources| *sources != self.engine.policy.sources());
        self.chores.do_soon();
    }

    /// Waits until received policies are in force, as they must be before a primary's first grant.
    pub fn finish_loading_policies(&mut self) {
        while self.loader.received.is_some() {
            self.advance_received(true);
        }
    }

    fn advance_received(&mut self, waits: bool) {
        let loader = &mut self.loader;
        if let Some((sources, worker)) = loader
            .receiving
            .take_if(|(_, worker)| waits || worker.is_finished())
        {
            let lineup = finish(worker);
            if loader
                .received
                .take_if(|wanted| *wanted == sources)
                .is_some()
            {
                match lineup {
                    Ok(lineup) => drop(self.engine.policy.replace(lineup)),
                    Err(error) => ffi::warn(&format!("cannot load the stored policy: {error}")),
                }
            }
        }
        if let (Some(wanted), None) = (&loader.received, &loader.receiving) {
            let (sources, known) = (wanted.clone(), self.engine.policy.codes());
            loader.receiving = Some((
                wanted.clone(),
                std::thread::spawn(move || Lineup::load(sources, known)),
            ));
        }
    }

    /// Runs with the chores.
    pub fn tend_policies(&mut self, ctx: Ctx<'_>) {
        self.advance_received(false);
        while !ctx.is_paused()
            && let Some((client, worker)) = self
                .loader
                .loads
                .pop_front_if(|(_, worker)| worker.is_finished())
        {
            client.answer(match finish(worker) {
                Err(error) => Reply::Error(format!("ERR {error}")),
                Ok(_) if !may_replicate(ctx) => {
                    Reply::Error("READONLY this node is no longer a primary".into())
                }
                Ok(loaded) => {
                    let id = Reply::bytes(loaded.id());
                    let retired = self.engine.policy.install(loaded);
                    self.policies_changed(ctx, retired);
                    id
                }
            });
        }
        if self.loader.receiving.is_some() || !self.loader.loads.is_empty() {
            self.chores.do_by(self.now() + POLL);
        }
    }

    fn policies_changed(&mut self, ctx: Ctx<'_>, retired: Retired) {
        self.replicate_state(ctx, Target::Both, "POLICY", &self.policy_sources().encode());
        std::thread::spawn(move || drop(retired));
    }
}

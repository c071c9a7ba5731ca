#!/usr/bin/env bash
# Takes one safety rule after another out of a copy of `core`, and expects the cluster simulator to fail.
#
#   scripts/mutants.sh [RULE...]
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

scripts/setup.sh rust
export CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")/mutants
export FENCEPOST_SCHEDULES=${FENCEPOST_SCHEDULES:-200000}
copy=$CARGO_TARGET_DIR/source
rm -rf "$copy"
mkdir -p "$copy"
git ls-files -z | xargs -0 cp --parents -t "$copy"

missed=()
# Each row is the rule, its file in core/src, a piece of text there, and what replaces that.
while IFS='@' read -r rule file old new; do
    (($# == 0)) || [[ " $* " == *" $rule "* ]] || continue
    source=$(<"core/src/$file")
    [[ $source == *"$old"* ]] || die "$rule: core/src/$file no longer has $old"
    printf '%s\n' "${source/"$old"/"$new"}" >"$copy/core/src/$file"
    output=$(cd "$copy" && cargo test --profile checked --locked -p fencepost-core --features tiny \
        --test cluster locks_are_exclusive 2>&1 </dev/null) || true
    cp "core/src/$file" "$copy/core/src/$file"
    if verdict=$(grep -m1 ' with seed ' <<<"$output"); then
        say "$rule: $verdict"
    else
        say "$rule: $(tail -n 3 <<<"$output")"
        missed+=("$rule")
    fi
done <<'RULES'
freeze-while-copied@slots/holding.rs@self.open -= &offer.slots;@
store-before-speaking@slots/outbox.rs@(message, self.changes.back_mut())@(message, None::<&mut Change>)
titles-reach-replicas@node/mod.rs@&& replicas.confirm(offset, settings.sync_replicas)@
titles-reach-the-disk@node/mod.rs@disk.has_ended(sync) ||@true ||
titles-from-the-file@engine/restart.rs@self.take_titles(&evidence.titles, |_, stored| stored);@
drop-stray-locks@slots/holding.rs@=> self.untidy.insert(slot),@=> {}
holdbacks-travel@engine/copies.rs@it.within(slots)@it.within(&Slots::default())
tokens-travel@engine/copies.rs@self.observe_token(now, record.reading);@
wait-out-a-lost-shard@engine/copies.rs@if self.settings.recovery {@if false {
ask-before-minting@slots/vacancy.rs@(_, Stage::Held) => true,@(_, Stage::Held) => false,
poll-twice@slots/vacancy.rs@_ => suspected.insert(slot),@_ => abandoned.insert(slot),
renounce-on-return@slots/holding.rs@self.renounce(local, &self.held_while_away.clone());@
leave-a-remnant@slots/mod.rs@|| !joins_another_shard@|| true
jump-at-promotion@tokens.rs@ + CLOCK_SKEW.micros()@
doubt-stale-leases@engine/restart.rs@Role::Primary => self.doubt_leases(newest, &ends),@Role::Primary => Vec::new(),
doubt-until-caught-up@engine/restart.rs@self.table.ledger.doubt(stale.collect());@
doubts-outlive-a-restart@recovery/ledger.rs@ ^ DOUBT@
trust-once-caught-up@node/mod.rs@self.engine.trust_loaded_leases();@
restate-a-resend@engine/acquire.rs@out.changed(hashed.key, Change::Restated(Hold { owner, lease }));@
RULES
((${#missed[@]} == 0)) || die "the simulator missed: ${missed[*]}"

# Debian's systemd unit lets Redis map code only from /usr/lib.
PREFIX ?= /usr
PORT ?= 6379
export CARGO_TARGET_DIR ?= target

# One profile and the whole workspace's features everywhere, so that wasmtime compiles once.
CARGO_FLAGS := --release --workspace --locked
RELEASE := $(CARGO_TARGET_DIR)/release
BUILT := $(CARGO_TARGET_DIR)/built
SOURCES := Cargo.toml Cargo.lock $(shell find core host module cli clients/rust policies \
	-name target -prune -o -type f -print)
# All but those that build a clone, or take a million locks through one connection.
SERVER_TESTS := $(addprefix --test ,$(filter-out packaging scale,$(basename $(notdir $(wildcard tests/tests/*)))))

SIMULATOR := cargo test --profile checked --locked -p fencepost-core --features tiny --test cluster

.PHONY: build run cli setup programs test lint simulate mutants smoke fuzz bench soak dist install uninstall help
.NOTPARALLEL:

build: ## Build the module, the fencepost command and the policies
	@scripts/setup.sh rust libclang wasm
	cargo build $(CARGO_FLAGS) --lib --bin fencepost
	@scripts/build-policies.sh
	@touch "$(BUILT)"

run: build ## Start Redis with the module on 127.0.0.1 (PORT=6379, ARGS="more server arguments")
	@scripts/run.sh "$(PORT)" $(ARGS)

cli: ## Open redis-cli on that server (PORT=6379)
	@PATH="$(CURDIR)/.tools/redis-8.8/bin:$$PATH" redis-cli -p "$(PORT)" $(ARGS)

setup: ## Install the three servers and the other tools that the tests use
	@scripts/setup.sh rust libclang wasm servers faketime

programs: setup build
	cargo build $(CARGO_FLAGS)

test: programs ## Run every test, on Redis 7.0, Redis 8.8 and Valkey 9.1, and again with io-threads
	cargo test --profile checked --locked -p fencepost-core
	$(SIMULATOR)
	cargo test $(CARGO_FLAGS) --exclude fencepost-core --no-fail-fast
	FENCEPOST_IO_THREADS=1 cargo test $(CARGO_FLAGS) --exclude fencepost-core --no-fail-fast $(SERVER_TESTS)
	clients/python/check.sh test
	examples/orders/run.sh

lint: ## Run rustfmt, clippy, ruff and mypy
	@scripts/setup.sh rust libclang linters
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	cargo clippy --profile checked --locked -p fencepost-core --features tiny --test cluster -- -D warnings
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --manifest-path fuzz/Cargo.toml --locked --target-dir "$(CARGO_TARGET_DIR)/fuzz" -- -D warnings
	clients/python/check.sh lint

simulate: ## Run the cluster simulator for longer (SCHEDULES=1000000, SEED=0)
	@scripts/setup.sh rust
	FENCEPOST_SCHEDULES=$(or $(SCHEDULES),1000000) FENCEPOST_SEED=$(or $(SEED),0) $(SIMULATOR) -- --nocapture

mutants: ## Show that the simulator notices each safety rule's removal
	scripts/mutants.sh

smoke: programs ## Smoke-test the other server versions (ARGS="redis-7.2.11")
	scripts/smoke.sh $(ARGS)

fuzz: ## Fuzz the decoders and parsers (ARGS="target...", FUZZ_SECONDS=60)
	scripts/fuzz.sh $(ARGS)

bench: programs ## Measure against other locks (ARGS="--help")
	"$(RELEASE)/bench" $(ARGS)

soak: programs ## Run the fault harness for a long time (ARGS="--help")
	"$(RELEASE)/soak" $(ARGS)

dist: $(BUILT) ## Pack what `install` installs into a tarball in target/dist
	@scripts/package.sh dist "$(or $(DIST_DIR),$(CARGO_TARGET_DIR)/dist)"

install: $(BUILT) ## Install under PREFIX (/usr), staged in DESTDIR if set
	@scripts/package.sh install "$(DESTDIR)$(PREFIX)"

uninstall: ## Remove what `install` installed
	@scripts/package.sh uninstall "$(DESTDIR)$(PREFIX)"

# A real file, so that `sudo make install` after `make build` needs no cargo.
$(BUILT): $(SOURCES)
	@$(MAKE) --no-print-directory build

help: ## List these targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile | expand -t 12

# Recipes that name a gatelab command run in the folder that you call them from, so they work on any lab.

set positional-arguments

bin := justfile_directory() / ".venv/bin"
gatelab := quote(bin / "gatelab")

[private]
default:
    @{{ quote(just_executable()) }} --justfile {{ quote(justfile()) }} --list --unsorted

# Open the console
[no-cd, no-exit-message]
console *args:
    @{{ gatelab }} "$@"

# Run a whole example lab
[no-cd, no-exit-message]
demo *args:
    @{{ gatelab }} demo "$@"

# Start a lab from an example or your own table
[no-cd, no-exit-message]
init *args:
    @{{ gatelab }} init "$@"

# Validate, and show what is stale
[no-cd, no-exit-message]
check *args:
    @{{ gatelab }} check "$@"

# Bring the lab up to date
[no-cd, no-exit-message]
run *args:
    @{{ gatelab }} run "$@"

# Label a ledger
[no-cd, no-exit-message]
label *args:
    @{{ gatelab }} label "$@"

# Train a Decision
[no-cd, no-exit-message]
train *args:
    @{{ gatelab }} train "$@"

# Time a bench's models
[no-cd, no-exit-message]
bench *args:
    @{{ gatelab }} bench "$@"

# Lock and run a gate
[no-cd, no-exit-message]
gate *args:
    @{{ gatelab }} gate "$@"

# Show or export a scorecard
[no-cd, no-exit-message]
scorecard *args:
    @{{ gatelab }} scorecard "$@"

# Show how each step stands
[no-cd, no-exit-message]
status *args:
    @{{ gatelab }} status "$@"

# Show the rows behind a scorecard's figure
[no-cd, no-exit-message]
rows *args:
    @{{ gatelab }} rows "$@"

# Show a gate's runs
[no-cd, no-exit-message]
history *args:
    @{{ gatelab }} history "$@"

# Take a quick look at a candidate
[no-cd, no-exit-message]
try *args:
    @{{ gatelab }} try "$@"

# Use a candidate
[no-cd, no-exit-message]
ask *args:
    @{{ gatelab }} ask "$@"

# Take a candidate or a ledger out of the lab
[no-cd, no-exit-message]
export *args:
    @{{ gatelab }} export "$@"

# Settle disputes, or audit a ledger
[no-cd, no-exit-message]
review *args:
    @{{ gatelab }} review "$@"

# Lock a gate, or amend its lock
[no-cd, no-exit-message]
lock *args:
    @{{ gatelab }} lock "$@"

# Open a sealed split
[no-cd, no-exit-message]
unseal *args:
    @{{ gatelab }} unseal "$@"

# Put a candidate into service
[no-cd, no-exit-message]
promote *args:
    @{{ gatelab }} promote "$@"

# Switch what is served
[no-cd, no-exit-message]
serve *args:
    @{{ gatelab }} serve "$@"

# Stop what is served
[no-cd, no-exit-message]
stop *args:
    @{{ gatelab }} stop "$@"

# Show what this box can run
[no-cd, no-exit-message]
doctor *args:
    @{{ gatelab }} doctor "$@"

# Say why a server died, from its log
[no-cd, no-exit-message]
diagnose *args:
    @{{ gatelab }} diagnose "$@"

# List the jobs
[no-cd, no-exit-message]
jobs *args:
    @{{ gatelab }} jobs "$@"

# Print a job's log
[no-cd, no-exit-message]
logs *args:
    @{{ gatelab }} logs "$@"

# Follow the jobs to their end
[no-cd, no-exit-message]
wait *args:
    @{{ gatelab }} wait "$@"

# Stop a job
[no-cd, no-exit-message]
cancel *args:
    @{{ gatelab }} cancel "$@"

# Queue a job again
[no-cd, no-exit-message]
retry *args:
    @{{ gatelab }} retry "$@"

# Move a job to the front of the queue
[no-cd, no-exit-message]
front *args:
    @{{ gatelab }} front "$@"

# Start no more jobs
[no-cd, no-exit-message]
pause *args:
    @{{ gatelab }} pause "$@"

# Let a paused queue go on
[no-cd, no-exit-message]
resume *args:
    @{{ gatelab }} resume "$@"

# Free the artifacts that nothing uses
[no-cd, no-exit-message]
gc *args:
    @{{ gatelab }} gc "$@"

# Keep the worker running, or print its systemd unit
[no-cd, no-exit-message]
worker *args:
    @{{ gatelab }} worker "$@"

# Print a shell's completion script
[no-cd, no-exit-message]
completion *args:
    @{{ gatelab }} completion "$@"

# Print the JSON Schema of lab.toml
[no-cd, no-exit-message]
schema *args:
    @{{ gatelab }} schema "$@"

# Run the tests
test *args:
    .venv/bin/pytest --numprocesses 2 --dist loadgroup "$@"

# Run the slow tests: Postgres, Kubernetes, Ollama, NVFP4, whole trainings, and vLLM if GATELAB_TEST_VLLM names one
test-long *args:
    .venv/bin/pytest --numprocesses 2 --dist loadgroup -m long "$@"

# Run the tests on a real Ray cluster. Ray probes for cloud services, so they get no network but loopback
test-ray *args:
    unshare --map-root-user --net sh -c 'ip link set lo up && exec .venv/bin/pytest -m ray "$@"' - "$@"

# Build a wheel, check what it holds, and use gatelab outside the checkout, from that wheel and from a git URL
test-install *args:
    .venv/bin/pytest -m install "$@"

# Check style, types and imports
lint:
    .venv/bin/ruff check .
    .venv/bin/ruff format --check .
    mkdir -p build/types/gatelab
    for folder in console jobs backends store; do ln -sfn ../../../$folder build/types/gatelab/$folder; done
    .venv/bin/mypy
    .venv/bin/lint-imports

# Build the CLINC output-mode lab: clinc DATA_FOLDER LAB_FOLDER
[no-cd]
clinc *args:
    @{{ quote(bin / "python") }} -P {{ quote(justfile_directory() / "benchmarks/clinc_lab.py") }} "$@"

# Kill a lab's processes at random, 200 times, and check that nothing changes: soak [--kills N] [--seed N]
soak *args:
    GATELAB_TEST_ALL=1 .venv/bin/pytest -m long tests/test_soak.py -s --timeout 0 --kills 200 "$@"

# Under PYTHONDONTWRITEBYTECODE, each timed process would compile the source again. An installed package never does.
[private]
compiled:
    @.venv/bin/python -m compileall -q console jobs backends store

# Time gatelab beside its peers
benchmark *args: compiled
    .venv/bin/python benchmarks/versus/main.py "$@"

# Time each feature at a usual size and at ten times it
scale *args: compiled
    @.venv/bin/python benchmarks/versus/scale.py "$@"

# Measure the console's first paint, idle cost and keys, on a very large lab
responsiveness *args: compiled
    @.venv/bin/python -P benchmarks/console.py "$@"

# Make the README's screenshot from a real run of the demo, or of a lab that has run: screenshot [LAB_FOLDER]
[no-cd]
screenshot *args:
    @{{ quote(bin / "python") }} -P {{ quote(justfile_directory() / "benchmarks/screenshot.py") }} "$@"

# Print the console's keys, as docs/console.md must list them
keys:
    @.venv/bin/python -P -c 'from gatelab.console.tui.keys import manual; print(manual(), end="")'

# Compare a bench's decode speed with llama-server's own timings
clock *args:
    @.venv/bin/python -P benchmarks/clock.py "$@"

# Compare the estimated and the measured memory of some encoder recipes
memory *args:
    @.venv/bin/python -P benchmarks/memory.py "$@"

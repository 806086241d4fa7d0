#!/usr/bin/env bash
# Usage: test.sh HEDDLE_COMMAND VERSION
set -uo pipefail
heddle=$1 version=$2 failures=0

# expect STATUS OUTPUT_PATTERN ARG...
expect() {
  local output status
  output=$("$heddle" "${@:3}" 2>&1)
  status=$?
  if [[ $status != "$1" || ! $output =~ $2 ]]; then
    echo "heddle ${*:3}: expected status $1 and /$2/, got status $status and: $output"
    failures=$((failures + 1))
  fi
}

# The printenv of macOS takes only one name.
# shellcheck disable=SC2016
print_each=(sh -c 'for name; do printenv "$name"; done' sh)

expect 0 "^heddle $version$" --version
expect 0 "--precision" run --help
expect 0 $'^cpu\n0,2\nddp\nbf16-mixed$' run --accelerator cpu --devices 0,2 --strategy=ddp --precision bf16-mixed \
  "${print_each[@]}" HEDDLE_ACCELERATOR HEDDLE_DEVICES HEDDLE_STRATEGY HEDDLE_PRECISION
expect 0 '^-1$' run --devices -1 -- printenv HEDDLE_DEVICES
HEDDLE_DEVICES=3 expect 0 '^3$' run printenv HEDDLE_DEVICES
expect 0 '^<--devices><0><><a b><--><\+\+><run><--help>$' run printf '<%s>' --devices 0 '' 'a b' -- ++ run --help
expect 7 '^$' run sh -c 'exit 7'
expect 0 $'^2\n1\nnode0\n29401$' run --num-nodes 2 --node-rank 1 --main-address node0 --main-port 29401 \
  "${print_each[@]}" HEDDLE_NUM_NODES HEDDLE_NODE_RANK HEDDLE_MAIN_ADDRESS HEDDLE_MAIN_PORT
expect 0 $'^2\n0\nnode0\n29401$' run --num_nodes 2 --node_rank=0 --main_address node0 --main_port 29401 \
  --max_restarts 1 "${print_each[@]}" HEDDLE_NUM_NODES HEDDLE_NODE_RANK HEDDLE_MAIN_ADDRESS HEDDLE_MAIN_PORT
expect 7 $'^try\n.*Restart 1 of 2.*\ntry\n.*Restart 2 of 2[^\n]*\ntry$' run --max-restarts 2 sh -c 'echo try; exit 7'
expect 139 'The job failed: sh was killed by signal 11' run sh -c 'ulimit -c 0; kill -SEGV $$'
if [[ $(uname) == Darwin ]]; then
  expect 0 'LibTorch +2\..*Devices +cpu.*no launcher.*8 MiB over 1 rank: [0-9.]+ ms.*fsdp +passed' doctor --accelerator cpu
  expect 1 'On macOS, Heddle runs one rank' doctor --accelerator cpu --devices 2
else
  expect 0 'LibTorch +2\..*Devices +cpu.*no launcher.*ranks 0, 1 on .*reduce_scatter +8 MiB over 2 ranks: [0-9.]+ ms' \
    doctor --accelerator cpu --devices 2
  expect 0 'ddp +passed.*fsdp +passed' doctor --accelerator cpu --devices 3 --strategy zero2 --precision bf16-true
fi

expect 2 '--node-rank.*at least 0' run --node-rank -1 true
expect 2 '--max-restarts' run --max-restarts -1 true
expect 1 'Not a directory' run --log-dir /dev/null/logs true
expect 1 'no network interface "none0".* lo' doctor --network-interface none0
expect 2 'bf16-mixd.*bf16-mixed' run --precision bf16-mixd true
expect 2 '--devices' run --devices 0 true
expect 2 '--device' run --device 2 true
expect 2 'PROGRAM is required' run --devices 2
expect 2 'subcommand is required'
expect 127 "cannot execute 'no-such-program'" run no-such-program

exit $((failures > 0))

#!/usr/bin/env bash
# Usage: two_nodes.sh PROGRAM ARGS. Runs heddle_tests as two nodes that meet on loopback and share one GPU.
# NCCL refuses two ranks on a GPU only if they have the same host id, so this tests it where there is no second GPU.
set -u
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
port=$((20000 + $$ % 10000))
NCCL_HOSTID=second "$@" --node=1 --port=$port &
NCCL_HOSTID=first "$@" --node=0 --port=$port
status=$?
wait $! && exit $status

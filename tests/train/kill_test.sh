#!/usr/bin/env bash
# usage: kill_test.sh TRAIN_BINARY ROUNDS
# The training binary under signals: whenever it is killed, resuming gives the unbroken run.
set -euo pipefail

train=$PWD/$1
fixtures=$PWD/tests/train/parity
cd "$TEST_TMPDIR"
flags=(--model="$fixtures/tied" --data="$fixtures/text.txt" --seq_len=8 --microbatch_size=1
  --global_batch=3 --reproducible --fp8_stats --fp8_history=4)
endless=(--steps=1000000 --resume)

fail() {
  echo "$*"
  cat output
  exit 1
}

pid=
trap '[[ -z $pid ]] || kill -KILL "$pid" 2>/dev/null' EXIT

start() {
  : >output
  "$train" "${flags[@]}" "${endless[@]}" "$@" >>output 2>&1 &
  pid=$!
}

await_output() {
  until grep -q "$1" output; do
    kill -0 "$pid" 2>/dev/null || fail "the run ended before it said \"$1\""
    sleep 0.02
  done
}

# Sends a signal, and checks the exit code.
end() {
  local code=0
  kill "-$1" "$pid"
  wait "$pid" 2>/dev/null || code=$?
  pid=
  [[ $code == "$2" ]] || fail "exit code $code after SIG$1, expected $2"
}

newest() {
  find run -name manifest.json 2>/dev/null | sed 's/.*step-0*//; s,/.*,,' | sort -n | tail -n 1
}

# With a checkpoint at every step, the run is nearly always saving. Most kills come after its first
# step, and the others while it starts or resumes.
RANDOM=7
torn=0
for ((round = 0; round < $2; ++round)); do
  before=$(newest || true)
  start --out=run --checkpoint_every=1 --ranks=$((1 + RANDOM % 3))
  if ((round % 5 != 0)); then
    await_output '^step '
    grep -q "${before:+Resuming from the checkpoint of step $before }" output ||
      fail "it did not resume from step $before"
  fi
  sleep "$(printf '0.%03d' $((RANDOM % 40)))"
  end KILL 137
  ! grep -q damaged output || fail "a kill damaged a checkpoint"
  for folder in run/checkpoints/step-*; do
    [[ ! -d $folder || -e $folder/manifest.json ]] || torn=$((torn + 1))
  done
done
((torn > 0)) || fail "no kill came during a save"

for signal in INT TERM USR1; do
  start --out=run
  await_output '^step '
  "$train" "${flags[@]}" "${endless[@]}" --out=run 2>errors && fail "two runs shared a folder"
  grep -q 'another run is using run' errors || fail "$(<errors)"
  end "$signal" 75
  [[ $(newest) == "$(wc -l <run/metrics.jsonl)" ]] || fail "SIG$signal did not save the last step"
done

steps=$(($(newest) + 2))
"$train" "${flags[@]}" --steps=$steps --export --out=run --resume >output
"$train" "${flags[@]}" --steps=$steps --export --out=unbroken --ranks=1 >output
without_speed() { sed -E 's/,"(tokens_per_s|elapsed_s|time)":[^,}]*//g' "$1/metrics.jsonl"; }
diff <(without_speed run) <(without_speed unbroken)
cmp run/fp8.jsonl unbroken/fp8.jsonl
cmp run/model/model.safetensors unbroken/model/model.safetensors
echo "$steps steps; $torn kills left an unfinished save"

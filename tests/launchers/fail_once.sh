#!/bin/sh
# A rank of a job that fails once, after all its ranks have run. Only the last rank exits, so the
# launchers of other nodes see no failure of their own.
if [ -e failed ]; then
    echo "restarts: $TORCHELASTIC_RESTART_COUNT"
    exec job_allreduce
fi
job_allreduce && touch "done.$RANK"
[ "$RANK" = $((WORLD_SIZE - 1)) ] || exec sleep 600
until set -- done.* && [ $# = "$WORLD_SIZE" ]; do sleep 0.05; done
touch failed
exit 1

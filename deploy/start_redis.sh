#!/bin/sh
# Usage: start_redis.sh DATA_DIRECTORY COMMAND...
#
# Truncate each append-only file after its last newline, then execute COMMAND.
#
# A power failure can leave zero bytes at the end of the file, which Redis does not load. Every
# complete command ends in a newline, so none is removed. Redis's own option for this,
# aof-load-corrupt-tail-max-size, is missing from Redis 7 and also discards the complete commands
# that follow a corrupt one.
set -eu

for path in "$1"/appendonlydir/*.incr.aof; do
    if [ -s "$path" ] && [ $(($(tail -c 1 "$path" | wc -l))) -eq 0 ]; then
        tail_bytes=$(($(tail -n 1 "$path" | wc -c)))
        dd if=/dev/null of="$path" bs=1 seek=$(($(wc -c <"$path") - tail_bytes)) 2>/dev/null
        printf '{"level":"WARNING","message":"%s","process":"redis","file":"%s","bytes":%d}\n' \
            "removed an incomplete write from the append-only file" "${path##*/}" "$tail_bytes" \
            >&2 || true # the log may be on a full disk
    fi
done

shift
exec "$@"

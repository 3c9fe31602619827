#!/bin/sh
# Some versions of Claude Desktop unpack a bundle without its permissions. So the manifest has the
# shell read this file, which needs none, and the programs get theirs back here.
here=${0%/*}
for program in "$here/batcher-mcp" "$here/health-monitor-mcp"; do
    [ -x "$program" ] || /bin/chmod u+x "$program"
done
exec "$here/batcher-mcp" "$@"

#!/usr/bin/env bash
# A PostgreSQL server for tests and benchmarks, on a free port of loopback.
#
#   scripts/postgres.sh install                  installs what those need, where there is apt
#   scripts/postgres.sh start DIR [SETTING...]   prints its URL; the first start creates it in DIR
#   scripts/postgres.sh crash DIR                ends it without a checkpoint
#   scripts/postgres.sh replicate DIR URL        starts a standby of that server, and prints its URL
#   scripts/postgres.sh promote DIR              makes a standby the primary
#   scripts/postgres.sh with COMMAND [ARGUMENT...]
#
# `with` gives a command TEST_DATABASE_URL, of a server that lasts as long and never flushes to disk.
set -euo pipefail

# Debian keeps the servers' programs off PATH.
if ! command -v initdb >/dev/null; then
    for folder in /usr/lib/postgresql/*/bin; do PATH=$folder:$PATH; done
fi
PATH=$PATH:/usr/sbin

install() {
    local need missing=() sudo=()
    for need in initdb:postgresql pgbouncer:pgbouncer faketime:faketime openssl:openssl strace:strace; do
        command -v "${need%:*}" >/dev/null || missing+=("${need#*:}")
    done
    [ "${#missing[@]}" != 0 ] || return 0
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# The server refuses to run as root.
as_owner() (
    cd /
    if [ "$(id -u)" = 0 ]; then
        setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups "$@"
    else
        "$@"
    fi
)

launch() {
    as_owner pg_ctl start --silent --pgdata "$1" --log "$1/server.log" --options "-p $2" >/dev/null 2>&1
}

start() {
    local dir=$1 port
    shift
    if ! command -v initdb >/dev/null; then
        echo "This needs PostgreSQL 15 or later; run \`$0 install\`, or put its initdb on PATH." >&2
        return 125
    fi
    if [ ! -f "$dir/PG_VERSION" ]; then
        mkdir -p "$dir"
        [ "$(id -u)" != 0 ] || chown nobody "$dir"
        as_owner initdb --no-sync --encoding UTF8 --locale C --username test --auth trust "$dir" >/dev/null
        printf '%s\n' "listen_addresses = '127.0.0.1'" "unix_socket_directories = ''" \
            "max_connections = 300" >>"$dir/postgresql.conf"
    fi
    printf '%s\n' "$@" >>"$dir/postgresql.conf"
    for _ in 1 2 3 4 5; do
        # Below the ports that the system lends to clients, so that it is still free after a crash.
        port=$(cat "$dir/port" 2>/dev/null || echo $((20000 + RANDOM % 10000)))
        if launch "$dir" "$port"; then
            echo "$port" >"$dir/port"
            echo "postgres://test@127.0.0.1:$port/postgres"
            return
        fi
    done
    tail "$dir/server.log" >&2
    return 125
}

crash() { as_owner pg_ctl stop --silent --mode immediate --pgdata "$1"; }

replicate() {
    [ "$(id -u)" != 0 ] || chown nobody "$1"
    chmod 700 "$1"
    as_owner pg_basebackup --no-sync --checkpoint fast --write-recovery-conf --pgdata "$1" --dbname "$2"
    rm "$1/port"
    start "$1"
}

promote() { as_owner pg_ctl promote --silent --pgdata "$1"; }

case ${1:-} in
    install | start | crash | replicate | promote) "$@" ;;
    with)
        shift
        dir=$(mktemp -d)
        trap 'crash "$dir" || true; rm -rf "$dir"' EXIT
        TEST_DATABASE_URL=$(start "$dir" "fsync = off")
        export TEST_DATABASE_URL
        "$@"
        ;;
    *)
        sed -n '2,11s/^# \?//p' "$0" >&2
        exit 2
        ;;
esac

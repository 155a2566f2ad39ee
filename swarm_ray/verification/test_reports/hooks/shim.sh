#!/bin/sh
# Precedes a program of the same name on PATH, and makes its test runs write a report.
name=${0##*/}
hooks=${0%/*/*/*}
reports=${SWARM_TEST_REPORT_DIRECTORY-}

# The program is the next match on PATH. This directory is removed first, since a version manager's shim searches too.
original_path=$PATH
PATH=:$PATH:
while case $PATH in *":${0%/*}:"*) ;; *) false ;; esac; do PATH=${PATH%%":${0%/*}:"*}:${PATH#*":${0%/*}:"}; done
PATH=${PATH#:}
PATH=${PATH%:}
program=$(command -v "$name") || { echo "$name: command not found" >&2; exit 127; }
# npm runs on Node and starts the test runner, so the shim stays on its PATH, unless a wrapper has just called it again.
if [ "$name" = node ] && [ "${SWARM_TEST_SHIM_PID-}" != $$ ]; then
    export PATH="$original_path" SWARM_TEST_SHIM_PID=$$
fi
[ -n "$reports" ] || exec "$program" "$@"

create_report() {
    report=$(mktemp "$reports/XXXXXXXX") && mv "$report" "$report.$1" && report=$report.$1
    unset SWARM_TEST_REPORT_DIRECTORY
}

# Exits with `$1`. If the check defers its runners' failures, records a non-zero `$1` and exits with 0.
exit_or_defer() {
    [ "$1" != 0 ] && [ -n "${SWARM_TEST_DEFER_FAILURE-}" ] || exit "$1"
    echo "$1" >"$report.deferred"
    exit 0
}

run_runner() {
    [ -n "${SWARM_TEST_DEFER_FAILURE-}" ] || exec "$program" "$@"
    "$program" "$@"
    exit_or_defer $?
}

# Runs a command, copies its output to the report, and exits with its exit code. `$1` filters what is printed.
run_and_record() {
    filter=$1
    shift
    { "$@"; echo $? >"$report.status"; } | tee "$report" | "$filter"
    read -r status <"$report.status"
    exit_or_defer "${status:-1}"
}

merge_streams() { "$@" 2>&1; }

# Prints the text of `go test -json` events, without the lines that only `-v` adds.
print_go_output() {
    awk -v verbose="$is_verbose" '
        !/^\{/ { print; next }
        match($0, /"Output":"([^"\\]|\\.)*"/) {
            text = substr($0, RSTART + 10, RLENGTH - 11)
            if (!verbose && text ~ /^ *(=== [A-Z]+ |--- (PASS|SKIP): |PASS\\n$)/) next
            count = split(text, parts, /\\\\/)
            for (i = 1; i <= count; i++) {
                part = parts[i]
                gsub(/\\n/, "\n", part); gsub(/\\t/, "\t", part); gsub(/\\"/, "\"", part)
                gsub(/\\u003c/, "<", part); gsub(/\\u003e/, ">", part); gsub(/\\u0026/, "\\&", part)
                printf "%s%s", (i > 1 ? "\\" : ""), part
            }
            fflush()
        }'
}

run_pytest() {
    case ":${PYTHONPATH-}:" in *":$hooks/python:"*) ;; *) export PYTHONPATH="$hooks/python${PYTHONPATH:+:$PYTHONPATH}" ;; esac
    exec "$program" "$@"
}

run_node() {
    case ${NODE_OPTIONS-} in
        *"$hooks"*) ;;
        *) export NODE_OPTIONS="--require \"$hooks/preload.cjs\" ${NODE_OPTIONS-}" ;;
    esac
    case " $* " in *" --test "*) ;; *) return ;; esac
    case $NODE_OPTIONS in *--test-reporter*) return ;; esac
    # After a script's path, `--test` is that script's own option.
    previous=-
    for argument; do
        case $previous:$argument in *:--test) break ;; *:-*) ;; -:* | -*=*:*) return ;; -*:*) ;; *) return ;; esac
        previous=$argument
    done
    # Node's runner has had reporters since 18.15 and 19.6, and has defaulted to `spec` outside a terminal since 23.
    case $("$program" --version) in
        v1[0-79].* | v18.[0-9].* | v18.1[0-4].*) return ;;
        v18.* | v2[0-2].*) default_reporter=tap ;;
        *) default_reporter=spec ;;
    esac
    case " $*" in
        *" --test-reporter-destination"*) ;;
        *" --test-reporter"*) set -- --test-reporter-destination=stdout "$@" ;;
        *) set -- "--test-reporter=$default_reporter" --test-reporter-destination=stdout "$@" ;;
    esac
    create_report jsonl
    run_runner "--test-reporter=$hooks/node_reporter.mjs" "--test-reporter-destination=$report" "$@"
}

run_go() {
    [ "${1-}" = test ] || return
    shift
    is_verbose=
    case " $* " in *" -"[chC]" "* | *" -list"* | *" -bench"* | *" -fuzz"*) return ;; esac
    case " $* " in *" -failfast"*) create_report bail.go ;; *) create_report go ;; esac
    case " $* " in *" -json "*) run_and_record cat "$program" test "$@" ;; *" -v "*) is_verbose=1 ;; esac
    run_and_record print_go_output "$program" test -json "$@"
}

run_cargo() {
    case "${1-} ${2-} " in "test "* | "t "* | [+-]*" test ") ;; *) return ;; esac
    case " $* " in *" --no-run "* | *" --list "* | *" --help "* | *" -h "* | *" --message-format"*) return ;; esac
    # `--quiet` hides the tests' names, and without `--no-fail-fast` one failure hides all later targets.
    option=--no-fail-fast
    case " $* " in *" --no-fail-fast "*) option= ;; esac
    for argument; do
        shift
        case $argument in
            -q | --quiet) ;;
            test | t) set -- "$@" "$argument" $option; option= ;;
            *) set -- "$@" "$argument" ;;
        esac
    done
    create_report cargo
    run_and_record cat merge_streams "$program" "$@"
}

run_ctest() {
    case " $* " in *" --output-junit"* | *" -"[NS]" "* | *" --show-only"* | *" --version "* | *" --help"*) return ;; esac
    case " $* " in *" --build-and-test "*) return ;; *" --stop-on-failure "*) create_report bail.xml ;; *) create_report xml ;; esac
    run_runner "$@" --output-junit "$report"
}

"run_$name" "$@"
exec "$program" "$@"

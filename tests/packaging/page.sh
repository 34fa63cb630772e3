# shellcheck shell=bash
# Follows a page of the documentation in a fresh clone, as a new user would. The caller has sourced
# project.sh.
#
# Every code block is run, in order, unless its fence names a language other than sh. In a block
# whose first line starts with "$ ", only such lines are commands, and the command must print the
# line that follows it. After a paragraph that says "two terminals", the first command is a server
# that listens on perftest's port.

# script_of PAGE: prints the page's commands.
script_of() {
  awk '
    function quoted(text) { gsub(/\047/, "\047\\\047\047", text); return "\047" text "\047" }
    /^```/ && !fenced { fenced = 1; runs = /^```(sh)?$/; lines = 0; next }
    /^```/ {
      if (command) print "shows " quoted("") " " quoted(command)
      if (runs && paragraph ~ /two terminals/) print "wait $!"
      fenced = 0; paragraph = command = ""; next
    }
    !fenced { if (blank && NF) paragraph = ""; blank = !NF; paragraph = paragraph " " $0; next }
    !runs { next }
    ++lines == 1 { transcript = /^\$ / }
    transcript {
      if (command) print "shows " quoted(/^\$ / ? "" : $0) " " quoted(command)
      command = /^\$ / ? substr($0, 3) : ""
      next
    }
    lines == 1 && paragraph ~ /two terminals/ { print "serve " quoted($0); next }
    { print }' "$1"
}

# shows LINE COMMAND. The status is not checked, since a page may show a program that fails.
shows() {
  local output
  output=$(eval "$2" 2>&1) || true
  [[ $output == *"$1"* ]] || { echo "$output" && return 1; }
}

# serve COMMAND
serve() {
  timeout 120 bash -c "$1" &
  until tcp_listens 18515; do
    kill -0 $! || return
    sleep 0.05
  done
}

# fresh_clone [URL]: sets `work` to a new folder, which has the last commit in `clone`.
fresh_clone() {
  work=$(mktemp -d --tmpdir hostverbs-clone.XXXXXX)
  trap 'rm -rf "$work"' EXIT
  chmod a+rx "$work"
  git clone --quiet "${1:-file://${source_dir:?}}" "$work/clone"
}

# follow PAGE: with $work as the home folder. The machine's packages stay as they are: apt only
# checks that it could install them.
follow() {
  {
    echo "source scripts/lib/pair.sh"
    declare -f shows serve
    # shellcheck disable=SC2016 # The page's shell expands these.
    echo 'sudo() { [[ $1 == apt* ]] && apt-get --simulate --quiet=2 "${@:2}"; }'
    echo "set -ex -o pipefail"
    script_of "$work/clone/$1"
  } >"$work/page.sh"
  (cd "$work/clone" && env -u BUILD_DIR "HOME=$work" "PATH=$work/.local/bin:$PATH" \
    sh tests/support/own_network.sh bash "$work/page.sh" </dev/null) ||
    die "a command of $1 failed"
}

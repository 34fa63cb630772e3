# shellcheck shell=bash
# Bash's completion for hostverbs. The commands and the options come from its --help.

_hostverbs_offer() { mapfile -t -O ${#COMPREPLY[@]} COMPREPLY < <(compgen "$@" -- "$word"); }

_hostverbs_value() {
  case $1 in
    --address)
      _hostverbs_offer -W "$(ip -o address 2>/dev/null | sed -En 's/.* inet6? ([^ /]+).*/\1/p')"
      ;;
    --memory) _hostverbs_offer -W "map copy share" ;;
    --allow | --deny) _hostverbs_offer -W "@rules@" ;;
    --like)
      compopt -o filenames 2>/dev/null
      _hostverbs_offer -W "connectx e810 infiniband iwarp soft-roce"
      _hostverbs_offer -o plusdirs -f -X '!*.toml'
      ;;
    --pcap | --report | --suppress | --trace) compopt -o default 2>/dev/null ;;
  esac
}

# _hostverbs_program INDEX: the program to run is that word.
_hostverbs_program() {
  if declare -F _command_offset >/dev/null; then
    _command_offset "$1"
  elif (($1 == COMP_CWORD)) && [[ $word != */* ]]; then
    _hostverbs_offer -c
  else
    compopt -o default 2>/dev/null
  fi
}

_hostverbs() {
  local word=${COMP_WORDS[COMP_CWORD]} command=${1/#\~/$HOME} help option="" i
  COMPREPLY=()
  if ((COMP_CWORD == 1)); then
    help=$("$command" --help 2>/dev/null)
    _hostverbs_offer -W "--help --version $(sed -En '/^Commands:/,/^$/s/^  ([a-z]+) .*/\1/p' <<<"$help")"
    return
  fi
  help=$("$command" "${COMP_WORDS[1]}" --help 2>/dev/null)

  # `option` is the one whose value comes next. Bash makes words of the '=' and ':' in a value.
  for ((i = 2; i <= COMP_CWORD; ++i)); do
    case ${COMP_WORDS[i]} in
      =) option=${COMP_WORDS[i - 1]} ;;
      :* | @) option=other ;;
      --)
        ((i < COMP_CWORD)) || break
        _hostverbs_program $((i + 1))
        return
        ;;
      -*)
        option=""
        if ((i < COMP_CWORD)) && [[ $help == *$'\n'"  ${COMP_WORDS[i]} "[!\ ]* ]]; then
          option=${COMP_WORDS[i]}
        fi
        ;;
      *)
        if [[ ${COMP_WORDS[1]} == exec ]] && ((i == 2)); then
          ((i < COMP_CWORD)) && continue
          _hostverbs_offer -W "$(cat "${HOSTVERBS_HOSTFILE:-/dev/null}" 2>/dev/null)"
          return
        fi
        if [[ ! $option && ${COMP_WORDS[i]} && ${COMP_WORDS[1]} =~ ^(run|cluster|exec)$ ]]; then
          _hostverbs_program "$i"
          return
        fi
        ((i == COMP_CWORD)) || option=""
        ;;
    esac
  done

  if [[ $option ]]; then
    word=${word#=}
    _hostverbs_value "$option"
  else
    _hostverbs_offer -W "$(sed -En 's/^  (-h,)?(--[a-z-]+).*/\2/p' <<<"$help")"
  fi
}

complete -F _hostverbs hostverbs

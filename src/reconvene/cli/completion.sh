# In ~/.bashrc, or in ~/.zshrc after compinit: eval "$(reconvene completion)"
if [ -n "${ZSH_VERSION-}" ]; then
    autoload -U +X bashcompinit && bashcompinit
fi

# The words come from --help, so they are always those of the installed release.
_reconvene() {
    local word=${COMP_WORDS[COMP_CWORD]} words=
    if [ "$COMP_CWORD" = 1 ]; then
        words=$(reconvene --help | sed -nE 's/^ {2,4}([a-z-]+)( .*)?$/\1/p')
    elif [ "${word#-}" != "$word" ]; then
        words=$(reconvene "${COMP_WORDS[1]}" --help 2>/dev/null | grep '^  -' | grep -o -e '--[a-z][a-z-]*' | sort -u)
    fi
    COMPREPLY=($(compgen -W "$words" -- "$word"))
}
complete -o default -F _reconvene reconvene

# Written by provision. In bash or zsh: source .provision/activate.sh
_provision_here=$(dirname -- "${BASH_SOURCE:-$0}")
# Of several stacks, the one that PROVISION_STACK names, or else the one that was installed last.
_provision_stack=${PROVISION_STACK:-}
if [ -z "$_provision_stack" ] && [ -f "$_provision_here/../.pixi/provision/stack.txt" ]; then
    read -r _provision_stack < "$_provision_here/../.pixi/provision/stack.txt"
fi
[ -d "$_provision_here/stacks/${_provision_stack:-default}" ] || _provision_stack=default
# A start-up file may have activated another environment since pixi did, so CONDA_PREFIX has to name this project.
if [ "${PIXI_PROJECT_ROOT:-}" -ef "$_provision_here/.." ] &&
    command grep -qsF "\"$PIXI_PROJECT_ROOT/p" "${CONDA_PREFIX:-}/conda-meta/pixi"; then
    _provision_prefix=$CONDA_PREFIX
elif [ -d "$_provision_here/../.pixi/envs/$_provision_stack" ]; then
    _provision_prefix=$(CDPATH= cd -P -- "$_provision_here/../.pixi/envs/$_provision_stack" >/dev/null && pwd -P)
elif [ -d "${CONDA_PREFIX:-}/provision/activation" ]; then
    _provision_prefix=$CONDA_PREFIX
else
    _provision_prefix=
fi
if [ -n "$_provision_prefix" ] && [ -x "$_provision_prefix/bin/python" ]; then
    eval "$("$_provision_prefix/bin/python" -I -S "$_provision_here/activate.py" sh "$_provision_prefix")"
else
    echo "provision: the environment is not installed; run: provision install" >&2
fi
unset _provision_here _provision_stack _provision_prefix

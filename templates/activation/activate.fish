# Written by provision. In fish: source .provision/activate.fish
set -l here (dirname -- (status filename))
# Of several stacks, the one that PROVISION_STACK names, or else the one that was installed last.
set -l stack $PROVISION_STACK
test -n "$stack"; or set stack (command cat "$here/../.pixi/provision/stack.txt" 2>/dev/null)
test -n "$stack"; and test -d "$here/stacks/$stack"; or set stack default
set -l prefix (realpath -- "$here/../.pixi/envs/$stack" 2>/dev/null)
if test -d "$PIXI_PROJECT_ROOT"; and command grep -qsF "\"$PIXI_PROJECT_ROOT/p" "$CONDA_PREFIX/conda-meta/pixi"
    and test (realpath -- "$PIXI_PROJECT_ROOT") = (realpath -- "$here/..")
    set prefix $CONDA_PREFIX
else if not test -d "$prefix"; and test -d "$CONDA_PREFIX/provision/activation"
    set prefix $CONDA_PREFIX
end
if test -n "$prefix"; and test -x "$prefix/bin/python"
    "$prefix/bin/python" -I -S "$here/activate.py" fish "$prefix" | source
else
    echo "provision: the environment is not installed; run: provision install" >&2
end

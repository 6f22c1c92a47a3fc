"""provision update"""

from provisioner.cli import output
from provisioner.cli.stack_options import StackOptions, with_stack_options


@with_stack_options
def command(*, options: StackOptions) -> None:
    """Resolve again, and show what moved.

    Options change the stored request: --with, --channel and --platform add to it, the others replace their part,
    and the value "any" frees a version.
    """
    from provisioner.cli.changing import change_options, show_end
    from provisioner.cli.terminal import Terminal
    from provisioner.project.project import find_project
    from provisioner.workflows.create import update

    output.start(options.as_json, options.verbose)
    show_end(update(find_project(), change_options(options), Terminal()))

"""Draw random components, and check their formats, flags and derivatives on the CPU and then on each other device.

nnet-component-test
nnet-component-test --import=my_component.py --type=MyComponent --device=cpu
"""

from __future__ import annotations

import shlex

from nnet.cli.parsing.flags import Flags, keywords
from nnet.tasks.components import check_components
from nnet.tasks.options import ComponentTestOptions


def main(argv: list[str]) -> int:
    flags = Flags("nnet-component-test", __doc__)
    flags.options(ComponentTestOptions)
    args = flags.parse(argv)
    report = check_components(**keywords(args, ComponentTestOptions))

    imports = [f"--import={module}" for module in getattr(args, "import")]
    for kind, device, draw, failures in report.failed:
        for failure in failures:
            print(f"FAIL {kind} on {device}: {failure}")
        again = [f"--device={device}", f"--srand={args.srand}", f"--type={kind}", f"--num-components={draw + 1}"]
        print("  to repeat it:", shlex.join(["nnet-component-test", *imports, *again]))
    for device, seconds in report.seconds.items():
        print(f"{device}: {args.num_components} components in {seconds:.1f} s")
    for device, reason in report.skipped.items():
        print(f"{device}: skipped: {reason}")
    print(f"{len(report.seconds) * args.num_components - len(report.failed)} passed, {len(report.failed)} failed")
    return 1 if report.failed or not report.seconds else 0

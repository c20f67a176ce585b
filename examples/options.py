"""The command line that the examples share."""

import argparse

import pullback as pb


def run(main):
    """Call `main(options)` on the chosen device. Its module's docstring is the help text."""
    parser = argparse.ArgumentParser(description=main.__globals__["__doc__"])
    parser.add_argument(
        "--device", default="cuda" if pb.gpu.is_available() else "cpu", help="cpu, cuda or cuda:N"
    )
    parser.add_argument("--small", action="store_true", help="a smaller problem, which takes seconds")
    parser.add_argument(
        "--plot", metavar="PATH", help="save a figure, if the example has one (needs matplotlib)"
    )
    options = parser.parse_args()
    with pb.default_device(options.device) as device:
        print(f"running on {device}")
        main(options)


def check(name, value, expected, tolerance):
    """Print a result beside its independent answer, and exit with an error if they differ."""
    print(f"{name}: {value:.8g} (expected {expected:.8g})")
    if not abs(value - expected) <= tolerance:
        raise SystemExit(f"{name} is off by more than {tolerance:g}")

"""Plans the sweep that docs/reference/sweeps.md shows, and saves the top of its report beside it. Needs Chromium.

python benchmarks/sweep_report.py [OVERRIDE...]
python benchmarks/sweep_report.py --page outputs/latest/report.html
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

SWEEP = [
    *("plan", "-m", "model=llama3_70b", "hardware=l40s,h100,h200,b200", "dtype=fp8", "backend=vllm", "parallel=auto"),
    *("evaluate.input_len=1000", "evaluate.output_len=250", "evaluate.arrival_rate=5", "select.max.tpot_ms=50"),
    "hardware.price_per_hour={l40s:1.8,h100:3,h200:3.8,b200:6}",
]
PICTURE = Path(__file__).parents[1] / "docs" / "reference" / "report.png"
WINDOW = "1300,1100"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--page", type=Path, help="a report that is already there")
    asked = parser.parse_args()
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        sys.exit("Neither chromium nor google-chrome is on PATH.")
    if not asked.page:
        subprocess.run([sys.executable, "-m", "pipeline", *SWEEP, *asked.overrides], check=True)
    page = (asked.page or max(Path("outputs/reports").glob("*/report.html"))).resolve()
    with TemporaryDirectory() as profile:
        flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--hide-scrollbars"]
        flags += [f"--user-data-dir={profile}", f"--window-size={WINDOW}", f"--screenshot={PICTURE}"]
        if os.geteuid() == 0:  # Chromium does not start as root otherwise
            flags.append("--no-sandbox")
        subprocess.run([chromium, *flags, page.as_uri()], check=True, capture_output=True)
    print(f"Saved {PICTURE}")


if __name__ == "__main__":
    main()

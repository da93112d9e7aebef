"""Make one HTML page about a work directory's latest run: findings first, then plots."""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('work_dir', type=Path, help="a work directory, or one run's folder in it")
    parser.add_argument(
        '-o', '--output', type=Path, help="by default report.html in the run's folder"
    )
    parser.add_argument('--json', action='store_true', help='print or write JSON instead')


def write_report(work_dir: Path, output: Path | None = None) -> Path:
    from mmext.monitor.records.run_records import RunRecords
    from mmext.monitor.report.page import render

    run = RunRecords.load(work_dir)
    return _write(output or run.log_dir / 'report.html', render(run))


def _write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding='utf-8', errors='replace')
    return path


def run(args: argparse.Namespace) -> int:
    if not args.json:
        print(write_report(args.work_dir, args.output))
        return 0
    from mmext.monitor.records.run_records import RunRecords

    text = json.dumps(RunRecords.load(args.work_dir).as_json(), indent=2)
    print(_write(args.output, text) if args.output else text)
    return 0

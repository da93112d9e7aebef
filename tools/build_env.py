"""Build a conda environment file into a folder, on a machine that has no conda.

Usage: build_env.py ENVIRONMENT_FILE PREFIX
"""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import rattler
import yaml


async def build(environment_file: Path, prefix: Path) -> None:
    environment = yaml.safe_load(environment_file.read_bytes())
    wanted = environment['dependencies']
    records = await rattler.solve(
        environment['channels'],
        [entry for entry in wanted if isinstance(entry, str)],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    print(f'Installing {len(records)} packages into {prefix}', flush=True)
    await rattler.install(records, prefix.resolve(), show_progress=sys.stderr.isatty())
    # What activating it would do: without this, PROJ prints errors, and a venv on top finds no data.
    (packages,) = prefix.glob('lib/python3.??/site-packages')
    data = str(prefix.resolve() / 'share/proj')
    (packages / 'proj_data.pth').write_text(
        f"import os; os.environ.setdefault('PROJ_DATA', {data!a})\n"
    )
    for section in (entry for entry in wanted if isinstance(entry, dict)):
        pip = [prefix / 'bin/python', '-m', 'pip', 'install', '--quiet', '--no-deps']
        # This script's own packages are for another Python.
        subprocess.run([*pip, *section['pip']], env=os.environ | dict(PYTHONPATH=''), check=True)


if __name__ == '__main__':
    asyncio.run(build(Path(sys.argv[1]), Path(sys.argv[2])))
    # rattler's threads can crash the interpreter while it shuts down, after all is installed.
    os._exit(0)

"""Passes all ranks' findings to the visualizer's backends, which only rank 0 writes to."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from textwrap import indent

from mmengine.runner import Runner
from mmengine.visualization import TensorboardVisBackend

from mmext.compat.patches import Patches
from mmext.compat.runners import visualizer_backends

from .records import record_files


class FindingPublisher:
    """Every backend gets the count of each kind as a scalar. TensorBoard also gets the text."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._folder = runner, Path(runner.log_dir) / record_files.FOLDER
        self._published: Counter = Counter()  # By rank.
        self._kinds: Counter = Counter()
        self._bytes_seen = 0

    def follow_logging(self, patches: Patches) -> None:
        def publish_first(action: Callable, *args: object, **kwargs: object) -> object:
            self.publish()
            return action(*args, **kwargs)

        for name in ('add_scalars', 'close'):
            patches.wrap(self._runner.visualizer, name, publish_first)

    def publish(self) -> None:
        try:
            for finding in self._new_findings():
                self._send(finding)
        except Exception as error:  # It must not end the run, or hide the error that ends it.
            self._runner.logger.warning(f'A finding did not reach the visualizer: {error!r}')

    def _new_findings(self) -> list[dict]:
        size = sum(path.stat().st_size for path in self._folder.glob('findings.*'))
        if size == self._bytes_seen:
            return []
        self._bytes_seen, new = size, []
        for rank, findings in record_files.read(self._folder, 'findings').items():
            new += findings[self._published[rank] :]
            self._published[rank] = len(findings)
        return sorted(new, key=lambda finding: finding['time'])

    def _send(self, finding: dict) -> None:
        tag, step = f'findings/{finding["kind"]}', finding['step']
        self._kinds[tag] += 1
        self._runner.visualizer.add_scalar(tag, self._kinds[tag], step)
        # Indented, or TensorBoard would read file names as Markdown.
        text = indent(f'{finding["message"]}\n{finding["details"]}', '    ')
        for backend in visualizer_backends(self._runner):
            if isinstance(backend, TensorboardVisBackend):
                backend.experiment.add_text(tag, text, step)
                backend.experiment.flush()

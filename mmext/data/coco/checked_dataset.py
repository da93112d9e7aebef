"""Makes mmdet's ``CocoDataset`` number its classes by name, mend its labels, and count them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import countOf, itemgetter
from typing import TYPE_CHECKING

from mmengine.dataset import BaseDataset

from mmext.compat.classes import loaded_classes
from mmext.compat.datasets import on_new_datasets
from mmext.compat.patches import Patches
from mmext.core.errors import error_line
from mmext.core.protocols import Samples
from mmext.core.tokens import without_tokens

from .mending import fill_area, has_box, in_file_order, list_by_name, turn_boxes

if TYPE_CHECKING:
    from mmdet.datasets.api_wrappers import COCO

_LISTED = 100  # The log names at most this many classes.
_KEY = 'label_census'


@dataclass
class LabelCounts:
    file: str
    classes: list[str]
    file_order: list[str]  # The classes, as mmdet would have numbered them.
    absent: list[str]  # The classes that the file has no category for.
    is_counted: bool = False
    counts: Counter[str] = field(default_factory=Counter)  # By class, without the crowds.
    crowds: Counter[str] = field(default_factory=Counter)
    others: Counter[str] = field(default_factory=Counter)  # By category, for those of no class.
    dropped: Counter[str] = field(default_factory=Counter)  # By the reason.
    without_area: int = 0
    without_outline: int = 0

    @property
    def total(self) -> int:
        return sum(part.total() for part in (self.counts, self.crowds, self.others, self.dropped))

    def __str__(self) -> str:
        if not self.is_counted:
            return f"{self.file} has its classes numbered in the metainfo's order."
        counts = [f'{name} {self.counts[name]:,}' for name in self.classes[:_LISTED]]
        if len(self.classes) > _LISTED:
            counts.append(f'and {len(self.classes) - _LISTED:,} more classes')
        reasons = {
            'crowds, which are ignored': self.crowds.total(),
            f'of other categories {[name for name, _ in self.others.most_common(5)]}': (
                self.others.total()
            ),
            **self.dropped,
        }
        left_out = ', '.join(f'{count:,} {reason}' for reason, count in reasons.items() if count)
        parts = [
            f'{self.file} has the labels {", ".join(counts)}',
            f'Left out: {left_out or "none"}',
        ]
        if self.without_area:
            parts.append(f"{self.without_area:,} state no area, and get their box's")
        if self.file_order != self.classes:
            parts.append("The classes are numbered in the metainfo's order, and not in the file's")
        return '. '.join(parts) + '.'


def label_counts_of(dataset: Samples) -> LabelCounts | None:
    return getattr(dataset, _KEY, None)


def label_count_lines(datasets: Iterable[Samples]) -> list[str]:
    """Datasets with the same file and counts share a line."""
    return list(dict.fromkeys(str(counts) for counts in map(label_counts_of, datasets) if counts))


@contextmanager
def checking_labels() -> Iterator[None]:
    """Applies to each dataset that is built in this block and uses ``CocoDataset``'s reader."""
    wrapped: list[type] = []

    def on_new_dataset(dataset: BaseDataset) -> None:
        for stock in loaded_classes('mmdet.datasets.CocoDataset'):
            # A panoptic dataset has another reader, whose labels and metric are of another kind.
            reader = getattr(dataset, 'COCOAPI', None)
            if isinstance(dataset, stock) and reader is vars(stock)['COCOAPI']:
                # The key also sets this dataset's stored index apart from an unchecked one.
                vars(dataset)[_KEY] = None
                if not wrapped:
                    patches.wrap(stock, 'load_data_list', _load)
                    wrapped.append(stock)

    with Patches() as patches:
        on_new_datasets(patches, on_new_dataset)
        yield


def _load(load: Callable, dataset: BaseDataset) -> list[dict]:
    if _KEY not in vars(dataset) or not dataset.metainfo.get('classes'):
        return load(dataset)
    reading = _Reading(without_tokens(str(dataset.ann_file)), list(dataset.metainfo['classes']))
    try:
        with Patches() as patches:
            patches.set(dataset, 'COCOAPI', partial(reading.open, dataset.COCOAPI))
            patches.set(dataset, 'parse_data_info', partial(reading.parse, dataset.parse_data_info))
            records = load(dataset)
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        problem = f'it lacks the key {error}' if isinstance(error, KeyError) else error_line(error)
        raise ValueError(
            f'{reading.labels.file} cannot be read as COCO JSON ({problem}): repair it, or export '
            'it again'
        ) from error
    vars(dataset)[_KEY] = reading.conclude(records)
    return records


class _Reading:
    """Counts a file's labels. It looks at single labels only where mmdet has dropped some."""

    def __init__(self, file: str, classes: list[str]) -> None:
        self.labels = LabelCounts(file, classes, classes, [])
        self._wanted: set = set()  # The ids of the classes.

    def open(self, open_stock: Callable[[str], 'COCO'], path: str) -> 'COCO':
        api, labels = open_stock(path), self.labels
        content, classes = api.dataset, set(labels.classes)
        names = {one['id']: one['name'] for one in content.setdefault('categories', [])}
        self._wanted = {key for key, name in names.items() if name in classes}
        labels.file_order = in_file_order(content['categories'], labels.classes)
        labels.absent = sorted(classes - set(names.values()), key=labels.classes.index)
        if list_by_name(content, labels.classes):
            kept = {one['id'] for one in content['categories']}
            if any(api.cat_img_map.get(twin) for twin in self._wanted - kept):
                api.createIndex()
                api.img_ann_map, api.cat_img_map = api.imgToAnns, api.catToImgs
        turn_boxes(content.get('annotations', []))
        for key, images in api.cat_img_map.items():
            if key not in self._wanted:
                labels.others[names.get(key, f'id {key!r}')] += len(images)
        for image in api.img_ann_map.keys() - api.imgs.keys():
            orphans = [one for one in api.img_ann_map[image] if one['category_id'] in self._wanted]
            labels.dropped['of images that the file does not list'] += len(orphans)
        return api

    def parse(self, parse_stock: Callable[[dict], dict], raw: dict) -> dict:
        try:
            record = parse_stock(raw)
            if len(record['instances']) == len(raw['raw_ann_info']):
                return record
        except (KeyError, TypeError, ValueError):
            record = None
        wanted = [one for one in raw['raw_ann_info'] if one['category_id'] in self._wanted]
        if record and len(record['instances']) == len(wanted):
            return record
        usable = list(filter(has_box, wanted))
        self.labels.without_area += sum(map(fill_area, usable))
        record = parse_stock(dict(raw, raw_ann_info=usable))
        if isinstance(record, dict) and 'instances' in record:
            ignored = sum(bool(one.get('ignore')) for one in usable)
            tiny = sum(min(one['bbox'][2:]) < 1 and not one.get('ignore') for one in usable)
            dropped = {
                'without a box': len(wanted) - len(usable),
                'marked ignore': ignored,
                'with a side under 1 px': tiny,
                'outside their image': len(usable) - len(record['instances']) - ignored - tiny,
            }
            self.labels.dropped += Counter(dropped)
        return record

    def conclude(self, records: list[dict]) -> LabelCounts:
        labels = self.labels
        try:
            instances = list(chain.from_iterable(map(itemgetter('instances'), records)))
            kinds = Counter(map(itemgetter('bbox_label', 'ignore_flag'), instances))
            for (label, is_crowd), count in kinds.items():
                (labels.crowds if is_crowd else labels.counts)[labels.classes[label]] += count
        except (KeyError, IndexError, TypeError):  # A subclass makes records of another kind.
            return labels
        labels.is_counted = True
        labels.without_outline = countOf(map(len, instances), 3)  # A box, a class and a flag.
        return labels

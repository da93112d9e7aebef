"""Has mmdet's ``CocoDataset`` number its classes by name, mend its labels, and count them."""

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

_LISTED = 100  # Of the classes, in the log.

_KEY = 'label_census'


@dataclass
class LabelCounts:
    file: str
    classes: list[str]
    file_order: list[str]  # The classes, as mmdet would have numbered them.
    absent: list[str]  # Those that the file has no category for.
    is_counted: bool = False
    counts: Counter[str] = field(default_factory=Counter)  # By class, without the crowds.
    crowds: Counter[str] = field(default_factory=Counter)
    others: Counter[str] = field(default_factory=Counter)  # By their category, which is no class.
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
    """Datasets that have read one file alike share a line."""
    return list(dict.fromkeys(str(own) for own in map(label_counts_of, datasets) if own))


@contextmanager
def checking_labels() -> Iterator[None]:
    """For each dataset that is built in this block, and has ``CocoDataset`` read its file."""
    wrapped: list[type] = []

    def meet(dataset: BaseDataset) -> None:
        for stock in loaded_classes('mmdet.datasets.CocoDataset'):
            # A panoptic dataset has another reader, whose labels and metric are of another kind.
            if (
                isinstance(dataset, stock)
                and getattr(dataset, 'COCOAPI', None) is vars(stock)['COCOAPI']
            ):
                vars(dataset)[_KEY] = None  # It also tells a stored index from a stock one.
                if not wrapped:
                    patches.wrap(stock, 'load_data_list', _load)
                    wrapped.append(stock)

    with Patches() as patches:
        on_new_datasets(patches, meet)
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
            f'{reading.census.file} cannot be read as COCO JSON ({problem}): repair it, or export '
            'it again'
        ) from error
    vars(dataset)[_KEY] = reading.conclude(records)
    return records


class _Reading:
    """It looks at single labels only in an image of which mmdet has dropped some."""

    def __init__(self, file: str, classes: list[str]) -> None:
        self.census = LabelCounts(file, classes, classes, [])
        self._wanted: set = set()  # The ids of the classes.

    def open(self, open_stock: Callable[[str], 'COCO'], path: str) -> 'COCO':
        api, census = open_stock(path), self.census
        content, classes = api.dataset, set(census.classes)
        names = {one['id']: one['name'] for one in content.setdefault('categories', [])}
        self._wanted = {key for key, name in names.items() if name in classes}
        census.file_order = in_file_order(content['categories'], census.classes)
        census.absent = sorted(classes - set(names.values()), key=census.classes.index)
        if list_by_name(content, census.classes):
            kept = {one['id'] for one in content['categories']}
            if any(api.cat_img_map.get(twin) for twin in self._wanted - kept):
                api.createIndex()
                api.img_ann_map, api.cat_img_map = api.imgToAnns, api.catToImgs
        turn_boxes(content.get('annotations', []))
        for key, images in api.cat_img_map.items():
            if key not in self._wanted:
                census.others[names.get(key, f'id {key!r}')] += len(images)
        for image in api.img_ann_map.keys() - api.imgs.keys():
            own = [one for one in api.img_ann_map[image] if one['category_id'] in self._wanted]
            census.dropped['of images that the file does not list'] += len(own)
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
        self.census.without_area += sum(map(fill_area, usable))
        record = parse_stock(dict(raw, raw_ann_info=usable))
        if isinstance(record, dict) and 'instances' in record:
            ignored = sum(bool(one.get('ignore')) for one in usable)
            tiny = sum(min(one['bbox'][2:]) < 1 and not one.get('ignore') for one in usable)
            self.census.dropped += Counter(
                {
                    'without a box': len(wanted) - len(usable),
                    'marked ignore': ignored,
                    'with a side under 1 px': tiny,
                    'outside their image': len(usable) - len(record['instances']) - ignored - tiny,
                }
            )
        return record

    def conclude(self, records: list[dict]) -> LabelCounts:
        census = self.census
        try:
            instances = list(chain.from_iterable(map(itemgetter('instances'), records)))
            kinds = Counter(map(itemgetter('bbox_label', 'ignore_flag'), instances))
            for (label, is_crowd), count in kinds.items():
                (census.crowds if is_crowd else census.counts)[census.classes[label]] += count
        except (KeyError, IndexError, TypeError):  # A subclass makes records of another kind.
            return census
        census.is_counted = True
        census.without_outline = countOf(map(len, instances), 3)  # A box, a class and a flag.
        return census

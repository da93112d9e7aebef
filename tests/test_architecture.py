"""The rules of docs/architecture.md."""

import ast
import re
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
from shapely import box

from tests.support.ranks import ROOT, python
from tests.support.scenes import write_labels, write_scene

# Each package may import those on later lines, and none on its own line.
LAYERS = [
    'cli',
    'autoconfig check inference demo',
    'export',
    'engine det seg',
    'adapter monitor fast_step',
    'data evaluation',
    'geo',
    'dist',
    'compat',
    'core configs',
]
DEPTHS = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
SOURCES = {
    '.'.join(path.relative_to(ROOT).with_suffix('').parts): ast.parse(path.read_text())
    for path in ROOT.glob('mmext/**/*.py')
}


def imports(module, tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name('.' * node.level + (node.module or ''), module.rpartition('.')[0])
            yield from (f'{base}.{alias.name}' for alias in node.names)


def points_backwards(importer, imported):
    source, target = ((name + '.').split('.')[1] for name in (importer, imported))
    is_ours = imported.startswith('mmext.') and {source, target} <= set(DEPTHS)
    return is_ours and source != target and DEPTHS[source] >= DEPTHS[target]


PAIRS = [(module, name) for module, tree in SOURCES.items() for name in imports(module, tree)]


def test_imports_point_one_way():
    assert {path.name for path in ROOT.glob('mmext/[!_]*/') if any(path.glob('*.py'))} == set(
        DEPTHS
    )
    assert [pair for pair in PAIRS if points_backwards(*pair)] == []


@pytest.mark.parametrize(
    ('module', 'line'),
    [
        ('mmext.core.sizes', 'from ..dist import store'),
        ('mmext.geo.base_dataset', 'import mmext.det.dataset'),
        ('mmext.engine.runner', 'from mmext import det'),
    ],
)
def test_the_rule_would_notice(module, line):
    assert points_backwards(module, *imports(module, ast.parse(line)))


@pytest.mark.parametrize('package', DEPTHS)
def test_the_parts_of_a_package_import_one_another_in_no_circle(package):
    uses = defaultdict(set)
    for pair in PAIRS:
        source, target = (name.split('.') for name in pair)
        if source[:2] == target[:2] == ['mmext', package] and source[2] != target[2]:
            uses[source[2]].add(target[2])
    assert set(TopologicalSorter(uses).static_order()) >= set(uses)  # It raises for a circle.


def test_no_two_modules_or_classes_have_one_name():
    modules = [module.rpartition('.')[2] for module in SOURCES if not module.endswith('__')]
    nodes = (node for tree in SOURCES.values() for node in tree.body)
    classes = [node.name for node in nodes if isinstance(node, ast.ClassDef)]
    assert [name for name, count in Counter(modules + classes).items() if count > 1] == []


def test_only_job_env_reads_the_launchers_variables():
    read = re.compile(r"""environ(\.get\(|\[)'(SLURM|TORCHELASTIC|OMPI|LOCAL|GROUP|WORLD|RANK)""")
    assert [m for m, tree in SOURCES.items() if read.search(ast.unparse(tree))] == [
        'mmext.dist.env'
    ]


def private_names(module, tree):
    """Those that are imported, or read from anything but ``self`` and ``super()``."""
    parts = (part for name in imports(module, tree) for part in name.split('.'))
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    names = {a.attr for a in attributes if ast.unparse(a.value) not in ('self', 'super()')}
    pythons = {'_asdict', '_fields', '_make', '_replace', '_exit', '_current_frames', '_getframe'}
    return {n for n in (names | set(parts)) - pythons if n[:1] == '_' and not n.endswith('__')}


def test_private_names_of_other_packages_are_used_only_in_compat_and_in_subclasses():
    found = {m: private_names(m, tree) for m, tree in SOURCES.items()}
    assert '_train_loop' in found['mmext.compat.runners']
    # These also reach into their parent's iterator and reducer.
    subclasses = {'mmext.engine.dataloader', 'mmext.engine.ddp'}
    assert {m for m, names in found.items() if names and '.compat.' not in m} == subclasses


def test_geo_cuts_tiles_without_any_mm_package(tmp_path):
    assert [
        pair for pair in PAIRS if '.geo.' in pair[0] and re.match('mm(?!ext|ap)', pair[1])
    ] == []
    pixels = write_scene(tmp_path / 'a.tif', 128, 64)
    write_labels(tmp_path / 'a.json', [box(70, 10, 90, 40)])
    code = f"""
import sys
sys.modules.update(dict.fromkeys(['mmengine', 'mmdet', 'mmcv', 'pycocotools']))
from importlib import import_module
for module in {[m for m in SOURCES if '.geo.' in m and not m.endswith(('__', 'parquet'))]}:
    import_module(module)
from torch.utils.data import DataLoader
from mmext.geo.base_dataset import BaseTileDataset
tiles = BaseTileDataset('*.tif', 'a.json', {str(tmp_path)!r}, classes=['tree'], tile_size=64)
_, tile = DataLoader(tiles, None, num_workers=1)
print(int(tile['image'].sum()), [round(x) for x in tile['instances'][0]['bbox']])
"""
    assert python(code).endswith(f'{pixels[:, 64:].sum()} [6, 10, 26, 40]\n')


def test_no_mocks_and_no_any():
    names = {name for module, tree in SOURCES.items() for name in imports(module, tree)}
    assert [name for name in names if name.startswith(('unittest', 'typing.Any'))] == []


def test_report_needs_neither_torch_nor_mmdet():
    code = """
import sys
sys.modules.update(dict.fromkeys(['torch', 'mmengine', 'mmdet', 'mmcv']))
from mmext.monitor.records.run_records import RunRecords
from mmext.monitor.report.page import render
from pathlib import Path
print(render(RunRecords.load(Path('tests/release/0.1.0/run')))[:15])
"""
    assert python(code).endswith('<!DOCTYPE html>\n')


def test_the_architecture_page_names_only_files_that_exist():
    paths = re.findall(r'`([\w/]+(?:\.py|/))`', (ROOT / 'docs/architecture.md').read_text())
    missing = {p for p in paths if not ((ROOT / 'mmext' / p).exists() or (ROOT / p).exists())}
    assert len(paths) > 50 and missing == set()


def test_the_table_of_patches_has_every_module_that_patches():
    table = (ROOT / 'docs/architecture.md').read_text().partition('## What mmext patches')[2]
    patch = re.compile(r'patches\.(wrap|enclose)\(|process_patches\.set\(')
    patching = [
        m.split('.', 1)[1] for m, tree in SOURCES.items() if patch.search(ast.unparse(tree))
    ]
    missing = [m for m in patching if f'`{m.replace(".", "/")}.py`' not in table]
    assert len(patching) > 5 and missing == []


def test_links_in_the_docs_lead_somewhere():
    pages = [ROOT / 'README.md', ROOT / 'CHANGELOG.md', *ROOT.glob('docs/*.md')]
    broken = []
    for page in pages:
        for path, anchor in re.findall(r'\]\((?!http)([^)#]*)#?([^)]*)\)', page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall('^#+ (.*)', target.read_text(), re.MULTILINE) if anchor else ()
            anchors = [re.sub(r'[^\w -]', '', text).lower().replace(' ', '-') for text in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, path, anchor))
    assert broken == []

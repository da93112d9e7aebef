"""The rules of docs/architecture.md."""

import ast
import re
from importlib.util import resolve_name

import pytest

from tests.support.ranks import ROOT, python

# Each folder or room may import those on later lines, and none on its own line.
LAYERS = {
    'mmext': [
        'cli',
        'runner preflight demo starter mapping',
        'monitor sampling raster coco loading',
        'memory',
        'upstream',
        'core configs',
    ],
    'mmext.runner': ['*', 'retry', 'guards', 'checkpoints edits'],
    'mmext.monitor': ['*', 'report', 'records probes', 'findings'],
    'mmext.mapping': ['*', 'work formats', 'objects'],
    'mmext.coco': ['*', 'index labels scoring'],
    'mmext.raster': ['*', 'tiles', 'cache labels detections', 'scenes'],
}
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
    for package, lines in LAYERS.items():
        depths = {name: depth for depth, line in enumerate(lines) for name in line.split()}
        if importer.startswith(f'{package}.') and imported.startswith(f'{package}.'):
            names = (
                name.removeprefix(f'{package}.').split('.')[0] for name in (importer, imported)
            )
            source, target = (name if name in depths else '*' for name in names)
            if source != target and {source, target} <= set(depths):
                return depths[source] >= depths[target]
    return False


def test_imports_point_one_way():
    pairs = ((module, name) for module, tree in SOURCES.items() for name in imports(module, tree))
    assert [pair for pair in pairs if points_backwards(*pair)] == []


@pytest.mark.parametrize(
    ('module', 'line'),
    [
        ('mmext.core.sizes', 'from ..upstream import store'),
        ('mmext.data.samplers.batch_plan', 'import mmext.det.dataset'),
        ('mmext.check.verdict', 'from mmext import runner'),
        ('mmext.geo.io.scene', 'from ..dataset import MAX_TILES'),
    ],
)
def test_the_rule_would_notice(module, line):
    assert points_backwards(module, *imports(module, ast.parse(line)))


def test_every_folder_has_its_place_and_says_what_it_may_import():
    for module, tree in SOURCES.items():
        *parent, folder, name = ('', *module.split('.'))
        if name == '__init__' and folder != 'mmext':
            assert folder in ' '.join(LAYERS['.'.join(parent[1:])]).split()
            assert 'import' in ast.get_docstring(tree).lower(), module


def private_names(module, tree):
    """Those that are imported, or read from anything but the object's own ``self``."""
    parts = (part for name in imports(module, tree) for part in name.split('.'))
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    names = {node.attr for node in attributes if ast.unparse(node.value) != 'self'} | set(parts)
    public = {
        '_asdict',
        '_make',
        '_replace',
        '_exit',
        '_current_frames',
        '_getframe',
    }  # Python's own, documented.
    return {name for name in names - public if name[:1] == '_' and not name.endswith('__')}


def test_private_names_of_other_packages_are_used_only_in_upstream():
    found = {m: private_names(m, tree) for m, tree in SOURCES.items()}
    assert '_train_loop' in found['mmext.compat.runners']
    assert {m: names for m, names in found.items() if names and '.upstream.' not in m} == {}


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
    patch = re.compile(r'(patches|Patches\(\))\.(wrap|set)\(')
    patching = [
        m.split('.', 1)[1] for m, tree in SOURCES.items() if patch.search(ast.unparse(tree))
    ]
    missing = [m for m in patching if f'`{m.replace(".", "/")}.py`' not in table]
    assert len(patching) > 20 and missing == []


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

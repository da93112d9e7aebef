# The demo's config, which ships inside the package. `mmext demo` makes its data.
_base_ = '../mmext/demo/config.py'

"""Advice on device memory that several findings give."""

ALLOCATOR_REMEDY = (
    'Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to fewer shapes.'
)
LEAK_REMEDY = (
    'Something keeps tensors from step to step: look for a list in a hook, loss or metric that '
    'stores them without .detach().cpu() or .item().'
)
MORE_GPUS = (
    'More GPUs will not help: they split the dataset, while each still holds the whole model and '
    'its own full batch.'
)

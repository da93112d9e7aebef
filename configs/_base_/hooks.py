# Turns on all of mmext's hooks under the stock Runner. ResilientRunner adds them by itself.
custom_imports = dict(imports=['mmext'])
custom_hooks = [
    dict(type='GPUMemoryHook'),
    dict(type='HostMemoryHook'),
    dict(type='OOMReportHook'),
    dict(type='PhaseTimerHook'),
    dict(type='HangWatchdogHook', timeout=300),
]

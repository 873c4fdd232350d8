"""The shipped group layer and epoch log, many nodes in one process, on virtual time.

`schedule.schedule` is the whole test: a storm of faults, and then a calm in which the cluster must come
back. It runs over any `host.Network`; `model.ModelNetwork` is one that does all that the contract allows.
"""

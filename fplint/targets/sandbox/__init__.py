"""Running the user's code so that it changes none of their files.

`supervisor` starts a `worker` process, and a `cleanup` process that outlives it. In the worker, `startup` has the
kernel refuse writes (`landlock`) and points Python's file functions (`redirects`, `libraries`) at a copy-on-write
`view`. Child processes go through `processes`. Nothing here imports torch, because the worker must be restricted
before torch starts threads.
"""

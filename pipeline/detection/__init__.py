"""The main job.

    list ─► skip what is done ─► unpack shards ─► preprocess ─► detect ─► commit
    └──────── driver ────────┘   └─────────────── Ray Data ──────────┘    driver

Nothing is imported here: each Ray worker loads only the module that it runs.
"""

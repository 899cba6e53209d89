"""Small layers with known answers, which show whether a GPU's driver computes correctly.

They run in a process of their own, because a faulty driver may crash or hang. `session/health.py`
starts that process and reads what it prints.
"""

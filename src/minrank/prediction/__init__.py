"""`minrank predict`: the number of heads and each one's rank, from the data alone.

Read from `api.py`. `problem.py` prepares the data, and `families.py` fits each family roughly. For
attention, `selection.py` then counts heads and directions: it fits a `layer.py` of `heads.py` by
`descent.py`, and checks it with `residuals.py`. The choices are here, so that checking them needs no torch.
"""

from typing import Literal

Family = Literal["softmax", "linear_qk", "fixed_operator"]
FamilyChoice = Literal["auto", Family]
Estimator = Literal["gauss_newton", "closed_form", "numerical_rank", "energy_rank", "rank_99"]

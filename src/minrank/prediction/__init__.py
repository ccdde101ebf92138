"""`minrank predict`: the rank from the data alone, with one full-rank fit and a rank test.

Read from `api.py`, which tries each of `families.py`. A family has its fit in `fits.py`, and the one
that suits the data goes to `rank_test.py`. The choices are here, so that checking them needs no torch.
"""

from typing import Literal

Family = Literal["softmax", "linear_qk", "fixed_operator"]
FamilyChoice = Literal["auto", Family]
Estimator = Literal["gauss_newton", "closed_form", "numerical_rank", "energy_rank", "rank_99"]

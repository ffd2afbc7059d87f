"""The finders. `find_memory` reads a compiled program, in the package `memory`.

The other two trace the user's call to a jaxpr (`calls`), run that on concrete arrays one equation
at a time (`interpreter`), and turn the equation at fault into a line of the user's code (`places`)
and a report (`causes`, `finding`).

`find_nan` starts in `nans`. Its interpreter (`nan_interpreter`) knows for each entry that is NaN or
infinite which equation made it (`trails`, `blame`, `lineage`). Before it offers a cure, it runs the
call again under `guard` (`guarded`), and compares the result with the limit at nearby inputs
(`nearby`).

`find_wrong_gradient` starts in `wrong_gradients`. It records each equation in float64, at the
inputs and at nearby points (`tape`, `runs`), and compares autodiff with finite differences for each
(`mismatches`). It narrows a mismatch down to one entry (`entries`), and also looks beyond
thresholds that small differences do not pass (`thresholds`, `margins`).

If that finds nothing, `lost_digits` compares the gradient in the user's dtypes with float64. Where
it is far off, it records what each equation loses (`roundoff`), bisects for the first loss that
matters, and says how it happened (`roundoff_causes`).
"""

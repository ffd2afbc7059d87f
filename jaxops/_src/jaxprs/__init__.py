"""Everything that reads or rebuilds a jaxpr, for the transforms and the finders.

| file | job |
|---|---|
| `transforms` | traces a user's call, with its models |
| `rewriting` | runs a jaxpr with a rule of one's own for each equation |
| `control_flow` | the table of primitives that hold a jaxpr: calls, branches and loops |
| `primitives` | the table of all other primitives: their traits and their axes |
| `axes` | says which axes of an equation's operands and results correspond |
| `lines` | finds the user's line behind an equation |
| `one_device` | runs a jaxpr on the CPU, without its mesh |
| `precision` | runs a jaxpr in float64 |
"""

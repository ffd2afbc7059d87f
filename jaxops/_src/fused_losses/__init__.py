"""The fused losses, which join a matrix product to its loss and so need not hold all logits.

Each supplies an `engine.loss.ChunkLoss`, which says what it does with one tile of the logits. The
package `engine` does the rest, and opens with a worked example.

`linear_cross_entropy`  The op of that name. `token_stats` has `linear_token_stats`.
`likelihood`            The `ChunkLoss` behind those two. `one_pass` is its fast path for bfloat16.
`distillation`          `linear_distillation_loss`.
`contrastive`           `softmax_contrastive_loss` and `sigmoid_contrastive_loss`.
`linear_loss`           The op for a user's function of the logits. The next three files serve it.
`token_program`         Finds the row program of that function, which computes one token's loss.
`row_loss`              The `ChunkLoss` that differentiates a row program. `chunk` uses it too.
`effects`               Runs the function's side effects, such as prints, chunk by chunk.
`heads`                 Checks `hidden`, `kernel`, `bias` and `num_classes`.
`scaling`               The soft cap and the temperature.
"""

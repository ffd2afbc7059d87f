site_name: jaxops
site_description: JAX ops with hand-written backward rules
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy]

nav:
  - Examples and notebooks: index.md
  - The ops: ops.md
  - Fine-tuning, post-training and contrastive losses: recipes.md
  - Find and cure a NaN: debugging.md
  - The contract: contract.md
  - The sources: sources.md
  - From other libraries: migration.md
  - Transforms and meshes: transforms.md
  - Accuracy: accuracy.md
  - Performance: performance.md
  - Adding an op: adding-an-op.md

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

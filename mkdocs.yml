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
  - Quick start: index.md
  - Find the line that takes the memory: memory.md
  - Chunk any function: chunk.md
  - Recipes for the fused losses: recipes.md
  - Find and cure a NaN: debugging.md
  - From other libraries: migration.md
  - Examples and notebooks: examples.md
  - Transforms and meshes: transforms.md
  - The reference: ops.md
  - The contract: contract.md
  - Accuracy: accuracy.md
  - Performance: performance.md
  - The sources: sources.md
  - Adding an op: adding-an-op.md

hooks: [scripts/mkdocs_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_overloads: false
            separate_signature: true
            line_length: 88
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

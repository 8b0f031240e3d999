"""The README.md sections common to trained and fine-tuned models."""

from collections.abc import Sequence

from captiond_training.data.splits import Splits

FRONT_MATTER = "---\npipeline_tag: image-to-text\nlibrary_name: captiond\n---\n"
USAGE_SECTION = "```sh\ncaptiond caption photo.jpg --model THIS_DIRECTORY\n```\n"
PLOT_SECTION = "\n![Loss, accuracy and CIDEr-D by epoch](history.png)\n"


def format_data_section(splits: Splits) -> str:
    caption_count = sum(len(example.references) for example in splits.train.values())
    return (
        f"## Data\n\n- `{splits.captions_name}`, with the SHA-256 `{splits.captions_sha256}`.\n"
        f"- Training: {len(splits.train):,} images with {caption_count:,} captions. "
        f"Validation: {len(splits.validation):,} images. Excluded: {len(splits.exclusions):,}."
    )


def format_markdown_table(table: Sequence[Sequence[str]]) -> str:
    header, *rows = (f"| {' | '.join(row)} |" for row in table)
    return "\n".join([header, "|---" * len(table[0]) + "|", *rows])

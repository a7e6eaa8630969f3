"""The rubric judge."""

from surfrl.config.section import Section


class JudgeConfig(Section):
    """The model that scores tasks with a rubric or a reference answer."""

    url: str | None = None
    """An OpenAI-compatible endpoint. By default Gemini's, with the key in `GEMINI_API_KEY`."""

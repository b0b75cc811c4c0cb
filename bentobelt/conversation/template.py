"""From a conversation to a prompt, by the model's chat template."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from bentobelt.conversation import images, listing, repairs, spelling
from bentobelt.conversation.fitting import Fitter
from bentobelt.conversation.images import Placeholder
from bentobelt.conversation.learning import reasoning, samples
from bentobelt.conversation.learning.samples import Render, Sampler
from bentobelt.conversation.learning.turns import Learned, learn
from bentobelt.conversation.markers import Markers
from bentobelt.conversation.messages import Conversation, Ending, Image, Json, Message, Thinking, Tool
from bentobelt.conversation.shielding import Shield
from bentobelt.conversation.syntax import TAG, Stage
from bentobelt.errors import InvalidRequest, brief

CUT_HERE = "zqcontinuehere"
LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # templates know only three
BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}  # in tokens, for templates that know none


@dataclass(frozen=True)
class Source:
    """A model's chat template. It may have several `texts`, of which `render` picks one."""

    render: Render
    texts: Sequence[str]
    reserved: Collection[str]  # the variables that callers may not set
    response_template: Json | None = None


@dataclass(frozen=True)
class Prompt:
    """`text` is shielded. The model's turn goes on from `stage`, and may reason for `reasoning_budget` tokens."""

    text: str
    learned: Learned
    stage: Stage
    reasoning_budget: int | None
    images: tuple[Image, ...] = ()  # for each of which the text has a placeholder


class ChatTemplate:
    """It learns twice, since many templates write a turn differently once there are tools. Any thread may use it.

    `markers` are not changed after this is made. Unless it `shields`, callers' text may spell control tokens,
    but for the `placeholder`, which a conversation with images needs.
    """

    def __init__(
        self,
        source: Source,
        tokenizer: Tokenizer,
        markers: Markers,
        end_tokens: Collection[int],
        shields: bool = True,
        placeholder: Placeholder | None = None,
    ) -> None:
        self._source = source
        self._markers = markers
        self._placeholder = placeholder
        added = tokenizer.get_added_tokens_decoder()
        ends = {markers.mark(added[token].content) for token in end_tokens if token in added}
        declared = reasoning.from_response_template(source.response_template)
        texts = [*source.texts, *(token.content for token in added.values())]
        self.plain = learn(Sampler(source.render, markers, ends), declared, texts)
        self.with_tools = learn(Sampler(source.render, markers, ends, samples.TOOLS), declared, texts)
        self._plain_fitter = self._fitter(self.plain, ())
        self._tools_fitter = self._fitter(self.with_tools, samples.TOOLS)
        self.shield = self._shield(tokenizer) if shields else Shield(tokenizer, self._for_images(tokenizer), ())

    def describe(self) -> str:
        """For the log."""
        learned = self.with_tools
        syntax = learned.syntax.describe(self._markers)
        if learned.why_generic:
            return f"{syntax}, which is the generic syntax, since the template {learned.why_generic}"
        return f"{syntax}, learned from the template"

    def write(self, conversation: Conversation) -> Prompt:
        if reserved := conversation.variables.keys() & self._source.reserved:
            raise InvalidRequest(f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")
        conversation = _with_something_to_continue(conversation)
        learned = self.with_tools if conversation.shown_tools else self.plain
        try:
            text, marks = self._text(conversation, learned)
        except Exception as error:
            reason = self.shield.plain(brief(error))
            raise InvalidRequest(f"the model's chat template refuses these messages: {reason}", "messages") from None
        if conversation.ending is Ending.CONTINUED:
            text = text.rpartition(CUT_HERE)[0]
            stage = self._stage_within(conversation.messages[-1], learned)
        else:
            stage = self._stage_after(text, learned)
        by_mark = conversation.images
        return Prompt(text, learned, stage, _budget(conversation.thinking, learned), tuple(by_mark[m] for m in marks))

    def _text(self, conversation: Conversation, learned: Learned) -> tuple[str, list[str]]:
        """With the marks of its images, in order."""
        tools = tuple(map(self.shield.tool, conversation.shown_tools))
        messages = self._messages(conversation, tools, learned)
        variables = _thinking_variables(conversation.thinking, learned) | self.shield.data(dict(conversation.variables))
        variables["add_generation_prompt"] = conversation.ending is Ending.NEW_TURN
        plain = [learned.spelling.message(each) for each in messages]
        marks = images.marks_in(messages)
        placeholder = self._placeholder
        if placeholder is None or not marks:
            return self._render_with_tools(learned, plain, tools, variables), []
        with suppress(Exception):  # a template that is for text alone may fail on parts, or pass them over
            as_parts = [images.spelled(each, placeholder, as_parts=True) for each in plain]
            text = self._render_with_tools(learned, as_parts, tools, variables)
            if text.count(placeholder.token) == len(marks):
                return text, marks
        as_text = [images.spelled(each, placeholder, as_parts=False) for each in plain]
        text = self._render_with_tools(learned, as_text, tools, variables)
        if text.count(placeholder.token) != len(marks):
            raise ValueError(
                f"they have {len(marks)} images, and the prompt has {text.count(placeholder.token)} places"
            )
        return text, marks

    def _render_with_tools(self, learned: Learned, plain: list[Json], tools: tuple[Tool, ...], variables: Json) -> str:
        try:
            return self._render(learned, plain, tools, variables)
        except Exception:
            if not tools:
                raise
        return self._render(learned, plain, tuple(map(listing.described_in_words, tools)), variables)

    def _messages(self, conversation: Conversation, tools: tuple[Tool, ...], learned: Learned) -> list[Message]:
        messages = repairs.link_results([self.shield.message(message) for message in conversation.messages])
        if conversation.ending is Ending.CONTINUED:  # a template would trim its text, and end its turn
            messages[-1] = replace(messages[-1], text=messages[-1].text + CUT_HERE)
        if learned.why_generic:
            messages = repairs.tools_as_text(messages)
        if tools and (learned.why_generic or not learned.lists_tools):
            messages = listing.with_listing(messages, tools, learned.syntax.calls, self._markers)
        fitter = self._tools_fitter if tools else self._plain_fitter
        return fitter.fit(messages, conversation.ending is Ending.NEW_TURN)

    def _render(self, learned: Learned, plain: list[Json], tools: tuple[Tool, ...], variables: Json) -> str:
        listed = None if learned.why_generic else spelling.listing(tools)
        return self._source.render(plain, tools=listed, **variables)

    def _fitter(self, learned: Learned, tools: tuple[Tool, ...]) -> Fitter:
        def render(messages: list[Message], new_turn: bool) -> str:
            plain = [learned.spelling.message(each) for each in messages]
            return self._render(learned, plain, tools, {"add_generation_prompt": new_turn})

        lists_tools = bool(tools) and learned.lists_tools and not learned.why_generic
        return Fitter(render, samples.PURPOSE if lists_tools else "")

    def _shield(self, tokenizer: Tokenizer) -> Shield:
        """The system and the assistant may write the syntax's ordinary tags, as instructions and histories do."""
        marks = self._markers.marks
        call_forms = "".join(self.with_tools.syntax.calls.forms)
        control = self._for_images(tokenizer)
        allowed = {self._markers.spell(form) for form in self.plain.syntax.reasoning or () if TAG.fullmatch(form)}
        for number, token in tokenizer.get_added_tokens_decoder().items():
            is_tag = bool(token.content.strip()) and not token.content.isalnum()
            is_in_template = number in marks or (is_tag and any(token.content in each for each in self._source.texts))
            if token.special or is_in_template:  # in some vocabularies, not even the markers of roles are special
                control[token.content] = number
            if number in marks and marks[number] in call_forms and not token.special:
                allowed.add(token.content)
        return Shield(tokenizer, control, allowed)

    def _for_images(self, tokenizer: Tokenizer) -> dict[str, int]:
        token = self._placeholder.token if self._placeholder else ""
        number = tokenizer.token_to_id(token)
        return {token: -1 if number is None else number} if token else {}

    def _stage_after(self, prompt: str, learned: Learned) -> Stage:
        """A prompt may have opened the reasoning, or closed it, or opened the text."""
        syntax = learned.syntax
        header = self._markers.spell(syntax.header).rstrip()

        def ends_with(form: str) -> bool:
            spelled = self._markers.spell(form).strip()
            return prompt.rstrip().endswith(spelled) and not header.endswith(spelled)

        if syntax.reasoning and ends_with(syntax.reasoning.opening):
            return Stage.REASONING
        if ends_with(syntax.text.opening):
            return Stage.TEXT
        if syntax.reasoning and ends_with(syntax.reasoning.closing):
            return Stage.ANSWER
        return Stage.START

    def _stage_within(self, message: Message, learned: Learned) -> Stage:
        if learned.syntax.reasoning:
            opening, closing = map(self._markers.spell, learned.syntax.reasoning)
            if message.text.lstrip().startswith(opening) and closing not in message.text:
                return Stage.REASONING
        return Stage.TEXT


def _with_something_to_continue(conversation: Conversation) -> Conversation:
    """To continue an empty turn is to start one."""
    *earlier, last = conversation.messages
    if conversation.ending is not Ending.CONTINUED:
        return conversation
    if last.calls or last.role == "tool":
        raise InvalidRequest("a last message with tool calls or a tool's result cannot be continued", "messages")
    if earlier and last == Message("assistant"):
        return replace(conversation, messages=tuple(earlier), ending=Ending.NEW_TURN)
    return conversation


def _thinking_variables(thinking: Thinking, learned: Learned) -> Json:
    variables = {} if thinking.is_on is None else samples.switches(thinking.is_on)
    if thinking.effort and learned.reads_effort:
        variables["reasoning_effort"] = LEVELS.get(thinking.effort, thinking.effort)
    return variables


def _budget(thinking: Thinking, learned: Learned) -> int | None:
    """Not every template has a switch, or levels of effort. A budget works on all."""
    if thinking.is_on is False:
        return 0
    if thinking.budget is None and thinking.effort and not learned.reads_effort:
        return BUDGETS.get(thinking.effort)
    return thinking.budget

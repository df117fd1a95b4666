"""The public names. Import them from `perdure`."""

from perdure.app import App
from perdure_agent.agent import Agent
from perdure_agent.hooks import (
    ModelStep,
    ToolCall,
    TurnConfig,
    TurnEnd,
    TurnInfo,
    WorkflowReport,
    has_tool_call,
    step_count_is,
)
from perdure_agent.models.claude import Claude
from perdure_agent.models.model import Model, ModelError, ModelReply, ModelRequest
from perdure_agent.models.openai_compatible import OpenAICompatible
from perdure_agent.tools.ask_user import AskUser
from perdure_agent.tools.mcp import MCPServer
from perdure_agent.tools.server_tool import ServerTool
from perdure_notifier.channels.channel import NatsSubject, Slack, Webhook
from perdure_notifier.channels.mail import Email
from perdure_notifier.schedules.schedule import Schedule
from perdure_shared.actions.action import action
from perdure_shared.actions.terms import Approvers, Confirm
from perdure_shared.client.client import Client
from perdure_shared.client.conversation import ConversationHandle
from perdure_shared.client.run import RunHandle
from perdure_shared.client.submission import SubmissionHandle, TurnResult
from perdure_shared.client.sync_client import SyncClient
from perdure_shared.domain.people import Approval, Question
from perdure_shared.domain.shapes import Notice
from perdure_shared.domain.usage import Budget, Price, Usage
from perdure_shared.errors import (
    ActionFailed,
    ApprovalRejected,
    NonRetryable,
    PerdureError,
    PromptAborted,
    PromptError,
    PromptFailed,
    PromptInvalid,
    PromptSkipped,
    PromptTimeout,
    RunFailed,
    StepFailed,
    WaitTimeout,
)
from perdure_shared.usercode.context import Context
from perdure_shared.usercode.limit import Limit
from perdure_shared.usercode.retry import Retry
from perdure_shared.values.files import File
from perdure_shared.wire.replies import Doubt, RunStatus, SubmissionStatus
from perdure_workflow.step import Step
from perdure_workflow.workflow import workflow

__all__ = [
    "ActionFailed",
    "Agent",
    "App",
    "Approval",
    "ApprovalRejected",
    "Approvers",
    "AskUser",
    "Budget",
    "Claude",
    "Client",
    "Confirm",
    "Context",
    "ConversationHandle",
    "Doubt",
    "Email",
    "File",
    "Limit",
    "MCPServer",
    "Model",
    "ModelError",
    "ModelReply",
    "ModelRequest",
    "ModelStep",
    "NatsSubject",
    "NonRetryable",
    "Notice",
    "OpenAICompatible",
    "PerdureError",
    "Price",
    "PromptAborted",
    "PromptError",
    "PromptFailed",
    "PromptInvalid",
    "PromptSkipped",
    "PromptTimeout",
    "Question",
    "Retry",
    "RunFailed",
    "RunHandle",
    "RunStatus",
    "Schedule",
    "ServerTool",
    "Slack",
    "Step",
    "StepFailed",
    "SubmissionHandle",
    "SubmissionStatus",
    "SyncClient",
    "ToolCall",
    "TurnConfig",
    "TurnEnd",
    "TurnInfo",
    "TurnResult",
    "Usage",
    "WaitTimeout",
    "Webhook",
    "WorkflowReport",
    "action",
    "has_tool_call",
    "step_count_is",
    "workflow",
]

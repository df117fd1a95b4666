import logging

from perdure import Agent, App, Retry, Step, workflow

bot = Agent("bot")


@bot.tool
def look(word: str) -> str:
    logging.getLogger("mine").warning("looking")
    return "PRIVATE result"


bot.action(name="pay")(lambda: "PRIVATE receipt")


def fail():
    raise ValueError("PRIVATE cause")


@workflow(agent=bot)
async def flow(step: Step, text: str) -> None:
    await step.sleep("nap", 0.01)
    await step.prompt("ask", text)
    await step.do("save", fail, retry=Retry(retries=0))


app = App(agents=[bot], workflows=[flow])

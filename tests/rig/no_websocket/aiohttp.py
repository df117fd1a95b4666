raise ImportError("the processes that tests start run without the websocket extra")

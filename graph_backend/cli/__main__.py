from graph_backend.cli.main import main

main()

from ismstream.cli.main import main

main()

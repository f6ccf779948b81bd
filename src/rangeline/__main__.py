from rangeline.services.cli.main import main

main()

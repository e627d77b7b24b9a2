from gcu_zoo.commands import main

if __name__ == "__main__":
    main()
